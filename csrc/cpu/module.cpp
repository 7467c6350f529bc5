// The Python face of the CPU kernels. Tensors arrive as addresses, after fastpose.ops has checked them. This is the
// only file that includes pybind11, which is slow to compile.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/bfloat16.h"
#include "cpu/conv_pool/conv_pool.h"
#include "cpu/dense/dense.h"
#include "cpu/depth/crop.h"
#include "cpu/depth/render.h"
#include "cpu/dlpack.h"
#include "cpu/fma_loop.h"
#include "cpu/recurrent/scan.h"
#include "cpu/spatial/model.h"
#include "cpu/standardise/standardise.h"
#include "cpu/workspace.h"

namespace py = pybind11;
using namespace fastpose;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

namespace {

using Address = std::uintptr_t;
using Flagged = std::pair<Address, bool>;

storage::Activations activations(Flagged x) { return {(void*)x.first, x.second}; }

// A struct from a Python tuple of its fields, which is the cheapest way to pass many numbers.
template <class Struct, class... Fields>
Struct from_tuple(const py::tuple& fields) {
  return std::apply([](auto... field) { return Struct{field...}; }, fields.cast<std::tuple<Fields...>>());
}

// See fastpose.runtime.cpu.survey. Reading the same facts in Python takes four times as long.
py::object survey(const py::capsule& exchange, py::handle tensor_type, py::handle parameter_type,
                  const py::tuple& tensors) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
  const auto holds = [](PyObject* flag) {
    if (!flag) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(flag).ptr() == Py_True;
  };
  static const auto view = exchange.get_pointer<dlpack::Exchange>()->view;
  std::string layout;
  layout.reserve(48 * tensors.size());
  py::list addresses(tensors.size());
  bool learns = false;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    PyObject* const object = PyTuple_GET_ITEM(tensors.ptr(), i);
    dlpack::Tensor tensor{};
    if (object != Py_None) {
      if (py::handle type = (PyObject*)Py_TYPE(object); !type.is(tensor_type) && !type.is(parameter_type))
        return py::none();
      if (view(object, &tensor)) return PyErr_Clear(), py::none();
      if (tensor.device_type != dlpack::Tensor::cpu || !tensor.data || !tensor.is_contiguous()) return py::none();
      if (holds(PyObject_CallMethodNoArgs(object, is_neg))) return py::none();
      learns = learns || holds(PyObject_GetAttr(object, requires_grad));
    }
    tensor.append_dtype_and_shape(layout);
    addresses[i] = std::uintptr_t(tensor.data) + tensor.byte_offset;
  }
  return py::make_tuple(py::bytes(layout), addresses, learns);
}

recurrent::Weights weights_of(const py::list& addresses) {
  recurrent::Weights weights(addresses.size() / recurrent::weight_count);
  std::size_t at = 0;
  for (auto& direction : weights)
    for (auto& address : direction) address = addresses[at++].cast<recurrent::Address>();
  return weights;
}

void bind_recurrent(py::module_& module) {
  using namespace recurrent;
  using A = recurrent::Address;
  using I = Index;
  static constexpr auto shape_of = from_tuple<Shape, std::string, bool, bool, I, I, I, I, I, I, I, A, A, A>;
  static constexpr auto split_of = from_tuple<Split, int, int, int>;
  py::class_<PackedWeights>(module, "PackedWeights", py::module_local()).def(py::init<>());
  module.def("recurrent_forward", [](py::tuple shape, py::tuple first, py::tuple later, py::list weights,
                                     PackedWeights* packed, py::tuple io) {
    const auto arguments = std::tuple(shape_of(shape), std::array{split_of(first), split_of(later)},
                                      weights_of(weights), packed, from_tuple<Forward, A, A, A, A, A, A, A, A, I>(io));
    const py::gil_scoped_release unlocked;
    std::apply(forward, arguments);
  });
  module.def(
      "recurrent_backward", [](py::tuple shape, py::tuple split, py::list weights, py::list dweights, py::tuple io) {
        const auto arguments = std::tuple(shape_of(shape), split_of(split), weights_of(weights), weights_of(dweights),
                                          from_tuple<Backward, A, A, I, A, A, A, A, A, A, A>(io));
        const py::gil_scoped_release unlocked;
        std::apply(backward, arguments);
      });
}

void bind_spatial(py::module_& module) {
  using namespace spatial;
  using A = spatial::Address;
  using I = Index;
  using Radices = const std::vector<int>&;
  static constexpr auto axis_of = from_tuple<Axis, I, I, I, I, I>;
  py::class_<Call>(module, "SpatialCall", py::module_local()).def(py::init<I, I, I, A, A, A, A, int>());
  py::class_<Model>(module, "SpatialModel", py::module_local())
      .def(py::init([](py::tuple rows, py::tuple columns, double beta, double eps, py::tuple accuracy, bool float64,
                       const std::vector<py::tuple>& chain, Radices vertical, Radices horizontal) {
        std::vector<Method> methods;
        for (const py::tuple& method : chain) methods.push_back(from_tuple<Method, bool, bool>(method));
        const auto limits = from_tuple<Accuracy, double, double, double, double>(accuracy);
        return Model({axis_of(rows), axis_of(columns), beta, eps, limits, float64}, methods, vertical, horizontal);
      }))
      .def("spectrum_bytes", &Model::spectrum_bytes)
      .def("transform_priors", &Model::transform_priors, WithoutGil())
      .def("forward", &Model::forward, WithoutGil())
      .def("backward", &Model::backward, WithoutGil());
}

void bind_conv_pool(py::module_ module) {
  using namespace conv_pool;
  using Sizes = const std::array<Index, 9>&;
  static constexpr auto shape = [](Sizes sizes) {
    return std::apply([](auto... size) { return Shape{size...}; }, sizes);
  };
  static constexpr auto weight = [](Flagged w) { return Weight{(float*)w.first, w.second}; };
  module.attr("planar_below") = planar_below;
  module.def("can_pair", [](Sizes s) { return can_pair(shape(s)); });
  module.def("packed_size", [](Sizes s, bool paired) { return packed_size(shape(s), paired); });
  module.def(
      "pack",
      [](Sizes s, Flagged w, bool paired, Address packed, int threads) {
        pack(shape(s), weight(w), paired, (float*)packed, threads);
      },
      WithoutGil());
  module.def(
      "forward",
      [](Sizes s, Flagged x, Address packed, bool paired, Address bias, double dropout, float scale, std::uint64_t seed,
         Flagged out, Address winners, int threads) {
        return forward(shape(s),
                       {activations(x), (float*)packed, paired, (float*)bias, dropout, scale, seed, activations(out),
                        (std::uint8_t*)winners},
                       threads);
      },
      WithoutGil());
  module.def(
      "weight_gradient",
      [](Sizes s, Flagged x, Flagged dout, Address winners, float scale, Flagged dweight, Address dbias, int threads) {
        weight_gradient(shape(s), activations(x), {activations(dout), (std::uint8_t*)winners, scale}, weight(dweight),
                        (float*)dbias, threads);
      },
      WithoutGil());
  module.def(
      "input_gradient",
      [](Sizes s, Flagged w, bool paired, Flagged dout, Address winners, float scale, Flagged dx, int threads) {
        input_gradient(shape(s), weight(w), paired, {activations(dout), (std::uint8_t*)winners, scale}, activations(dx),
                       threads);
      },
      WithoutGil());
}

void bind_standardise(py::module_& module) {
  module.def(
      "standardise_forward",
      [](Flagged x, Flagged y, Address mean, Address variance, float eps, Index rows, Index channels, int threads) {
        standardise::forward(activations(x), activations(y), (float*)mean, (float*)variance, eps, rows, channels,
                             threads);
      },
      WithoutGil());
  module.def(
      "standardise_backward",
      [](Flagged x, Flagged dy, Flagged dx, Address mean, Address variance, float eps, Index rows, Index channels,
         int threads) {
        standardise::backward(activations(x), activations(dy), activations(dx), (float*)mean, (float*)variance, eps,
                              rows, channels, threads);
      },
      WithoutGil());
}

}  // namespace

PYBIND11_MODULE(FASTPOSE_MODULE, module) {
  bind_recurrent(module);
  bind_conv_pool(module.def_submodule("conv_pool"));
  module.def("survey", survey);
  module.def("has_bfloat16_products", has_bfloat16_products);
  module.def("fma_loop", fma_loop, WithoutGil());
  module.def("locate_person", locate_person, WithoutGil());
  module.def("dense_multiply", dense::multiply, WithoutGil());
  module.def("dense_multiply_nonzeros", dense::multiply_nonzeros, WithoutGil());
  module.def("resample_depth", resample_depth, WithoutGil());
  module.def("draw_cones", draw_cones, WithoutGil());
  module.def("draw_sheet", draw_sheet, WithoutGil());
  module.def("sense_depth", sense_depth, WithoutGil());
  module.def("step_blanket", step_blanket, WithoutGil());
  bind_spatial(module);
  bind_standardise(module);
  py::class_<Workspace>(module, "Workspace", py::buffer_protocol(), py::module_local())
      .def(py::init<std::size_t>())
      .def_buffer([](Workspace& block) { return py::buffer_info(block.as<std::uint8_t>(), block.bytes()); })
      .def_static("release_idle", Workspace::release_idle)
      .def_static("take_peak", Workspace::take_peak)
      .def_static("poison", Workspace::poison);
}

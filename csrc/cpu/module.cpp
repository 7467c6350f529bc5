// The Python face of the CPU kernels. Tensors arrive as addresses, after fastpose.ops has checked them. This is the
// only file that includes pybind11, which is slow to compile.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/depth/crop.h"
#include "cpu/workspace.h"

namespace py = pybind11;
using namespace fastpose;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

PYBIND11_MODULE(FASTPOSE_MODULE, module) {
  module.def("locate_person", locate_person, WithoutGil());
  module.def("resample_depth", resample_depth, WithoutGil());
  py::class_<Workspace>(module, "Workspace", py::buffer_protocol(), py::module_local())
      .def(py::init<std::size_t>())
      .def_buffer([](Workspace& block) { return py::buffer_info(block.as<std::uint8_t>(), block.bytes()); })
      .def_static("release_idle", Workspace::release_idle)
      .def_static("take_peak", Workspace::take_peak)
      .def_static("poison", Workspace::poison);
}

// The parts of DLPack's C interface, version 1, that read a tensor's layout. Their own layout is fixed by that
// standard.
#pragma once

#include <cstdint>
#include <string>

namespace fastpose::dlpack {

struct Tensor {
  static constexpr int cpu = 1;

  char* data;
  std::int32_t device_type, device_index, dimensions;
  std::uint32_t dtype;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;

  bool is_contiguous() const {
    std::int64_t expected = 1;
    for (int axis = dimensions - 1; strides && axis >= 0; expected *= shape[axis--])
      if (shape[axis] != 1 && strides[axis] != expected) return false;
    return true;
  }

  void append_dtype_and_shape(std::string& key) const {
    const std::int64_t header[] = {dimensions, dtype};
    key.append(reinterpret_cast<const char*>(header), sizeof header);
    key.append(reinterpret_cast<const char*>(shape), dimensions * sizeof *shape);
  }
};

// What the capsule `torch.Tensor.__dlpack_c_exchange_api__` points to.
struct Exchange {
  std::uint32_t major_version, minor_version;
  void *older_version, *allocate, *export_owned, *import_owned;
  // Non-zero, with a Python error set, if the tensor has no plain memory.
  int (*view)(void* object, Tensor* out);
};

}  // namespace fastpose::dlpack

// Fills a kernel's fields from Python keyword arguments, checking every tensor.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <type_traits>

#include "runtime/view.h"

namespace treeproj {

namespace py = pybind11;

template <class T>
constexpr const char* dtype_name() {
  if constexpr (std::is_same_v<T, float>) return "float32";
  if constexpr (std::is_same_v<T, Bf16>) return "bfloat16";
  if constexpr (std::is_same_v<T, double>) return "float64";
  if constexpr (std::is_same_v<T, std::int64_t>) return "int64";
  if constexpr (std::is_same_v<T, std::int32_t>) return "int32";
  if constexpr (std::is_same_v<T, std::int16_t>) return "int16";
  if constexpr (std::is_same_v<T, std::uint8_t>) return "uint8";
  if constexpr (std::is_same_v<T, bool>) return "bool";
}

class Arguments {
 public:
  explicit Arguments(const py::dict& given) : given_(given) {}

  template <class T, int Rank>
  void operator()(const char* name, Optional<T, Rank>& view) {
    if (!given_.contains(name)) return;
    if (given_[name].is_none()) {
      ++used_;
    } else {
      (*this)(name, static_cast<View<T, Rank>&>(view));
    }
  }

  template <class T, int Rank>
  void operator()(const char* name, View<T, Rank>& view) {
    const py::object tensor = take(name);
    const char* dtype = dtype_name<std::remove_const_t<T>>();
    if (!py::isinstance(tensor, plain_)) fail(name, "must be a tensor");
    // A subclass, such as a quantised weight, may keep its numbers in any form or place.
    const py::handle kind = py::type::handle_of(tensor);
    if (!kind.is(plain_) && !kind.is(py::object(torch_.attr("nn").attr("Parameter")))) {
      fail(name, "must be a plain tensor");
    }
    if (!strided_.is(tensor.attr("layout")) || tensor.attr("is_nested").cast<bool>() ||
        tensor.attr("is_neg")().cast<bool>()) {
      fail(name, "must be a dense tensor");
    }
    if (!tensor.attr("dtype").is(torch_.attr(dtype))) fail(name, std::string("must be ") + dtype);
    const py::tuple shape = tensor.attr("shape"), stride = tensor.attr("stride")();
    if (shape.size() != Rank) fail(name, "must have " + std::to_string(Rank) + " dimensions");
    bool empty = false;
    Index extent = 1;
    for (int axis = 0; axis < Rank; ++axis) {
      view.shape[axis] = shape[axis].cast<Index>();
      view.stride[axis] = stride[axis].cast<Index>();
      empty |= view.shape[axis] == 0;
      extent += (view.shape[axis] - 1) * view.stride[axis];
    }
    if (!empty && view.shape[Rank - 1] > 1 && view.stride[Rank - 1] != 1) {
      fail(name, "must be contiguous along its last dimension");
    }
    const int device = device_of(name, tensor);
    view.data = reinterpret_cast<T*>(tensor.attr("data_ptr")().cast<std::uintptr_t>());
    // Sharded training frees a weight's storage and leaves its shape.
    extent += tensor.attr("storage_offset")().cast<Index>();
    const Index held = tensor.attr("untyped_storage")().attr("nbytes")().cast<Index>();
    if (!empty && (!view.data || held < extent * Index{sizeof(T)})) {
      fail(name, "has no memory behind it");
    }
    if (device_.value_or(device) != device) fail(name, "is on another device than the rest");
    device_ = device;
  }

  template <class T>
    requires std::is_arithmetic_v<T>
  void operator()(const char* name, T& scalar) {
    try {
      scalar = take(name).cast<T>();
    } catch (const py::cast_error&) {
      fail(name, "is not a number of the right kind");
    }
  }

  // The device of the tensors, once all fields are read: -1 for the host.
  int finish() const {
    require(used_ == given_.size(), "got an argument that it does not take");
    return device_.value_or(-1);
  }

 private:
  [[noreturn]] static void fail(const char* name, const std::string& problem) {
    throw std::invalid_argument(std::string(name) + " " + problem);
  }

  static int device_of(const char* name, const py::object& tensor) {
    if (tensor.attr("is_cpu").cast<bool>()) return -1;
    if (!tensor.attr("is_cuda").cast<bool>()) fail(name, "must be on the CPU or a CUDA device");
    return tensor.attr("get_device")().cast<int>();
  }

  py::object take(const char* name) {
    if (!given_.contains(name)) fail(name, "is missing");
    ++used_;
    return given_[name];
  }

  const py::dict& given_;
  const py::module_ torch_ = py::module_::import("torch");
  const py::object plain_ = torch_.attr("Tensor"), strided_ = torch_.attr("strided");
  std::size_t used_ = 0;
  std::optional<int> device_;
};

}  // namespace treeproj

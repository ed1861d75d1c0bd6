// Takes a tensor's address through its Python methods, so that no torch header is needed.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace imr {

// A contiguous tensor whose elements have the size of T, or None.
template <class T>
struct Pointer {
  T* address = nullptr;
  operator T*() const { return address; }
};

}  // namespace imr

namespace pybind11::detail {

template <class T>
struct type_caster<imr::Pointer<T>> {
  PYBIND11_TYPE_CASTER(imr::Pointer<T>, const_name("Tensor"));

  bool load(handle tensor, bool) {
    if (tensor.is_none()) return true;
    if (!tensor.attr("is_contiguous")().cast<bool>()) {
      throw value_error("a native kernel was given a tensor that is not contiguous");
    }
    if (tensor.attr("element_size")().cast<size_t>() != sizeof(T)) {
      throw value_error("a native kernel was given a tensor of the wrong dtype");
    }
    value.address = reinterpret_cast<T*>(tensor.attr("data_ptr")().cast<uintptr_t>());
    return true;
  }
};

}  // namespace pybind11::detail

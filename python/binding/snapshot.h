// Tells quickly whether some modules are as they were. In decoding, reading their tensors through
// Python on every call would take a tenth of the time.
#pragma once

#include <cstring>

#include "python/binding/torch_caller.h"

namespace genai_ops {

class Snapshot {
 public:
  // Notes the type of each of `objects`, and every item of each of `dicts`.
  Snapshot(const std::vector<nb::object>& objects, const std::vector<nb::dict>& dicts) {
    for (const nb::object& each : objects) types_.push_back({each, nb::borrow(each.type())});
    for (const nb::dict& each : dicts) {
      dicts_.push_back({each, Py_ssize_t(each.size())});
      note_lines(each, each.size() ? kLine + 3 * sizeof(void*) * each.size() : 0);
      for (const auto [key, value] : each) items_.push_back({nb::borrow(key), nb::borrow(value)});
    }
  }

  // What an op may take in place of a tensor, for as long as this snapshot is current. A tensor
  // that the op would refuse is given back as it is.
  nb::object hold(nb::object tensor) {
    TorchCaller caller;
    const Tensor view = caller.tensor({tensor.ptr()}, "tensor");
    const nb::object storage = call_method(tensor, torch.untyped_storage);
    memory_.push_back({tensor, storage, view.data(), bytes_in(storage)});
    // People give a parameter another view of its memory, through `.data`.
    if (!tensor.type().is(torch.tensor_type)) forms_.push_back({tensor, form_of(tensor)});
    note_lines(tensor, 3 * kLine), note_lines(storage, kLine);
    return view.fits_its_storage() ? nb::cast(HeldTensor{tensor, view}) : tensor;
  }

  bool is_current() const {
    // Since the last call the weights have pushed all this out of the caches. Fetching it at once
    // overlaps the waits.
    for (const void* line : lines_) __builtin_prefetch(line);
    for (const auto& [object, type] : types_) {
      if (!object.type().is(type)) return false;
    }
    const Pair* item = items_.data();
    for (const auto& [dict, size] : dicts_) {
      if (PyDict_Size(dict.ptr()) != size) return false;
      PyObject *key, *value;
      for (Py_ssize_t at = 0; size && PyDict_Next(dict.ptr(), &at, &key, &value); ++item) {
        if (key != item->first.ptr() || value != item->second.ptr()) return false;
      }
    }
    for (const auto& [tensor, form] : forms_) {
      if (!form_of(tensor).equal(form)) return false;
    }
    return std::ranges::all_of(memory_, [](const Memory& each) {
      return data_pointer(each.tensor) == each.data && bytes_in(each.storage) == each.bytes;
    });
  }

  // For Python's collector, since a module's attributes may lead back to its snapshot.
  int traverse(visitproc visit, void* arg) const {
    for (const auto& pairs : {&types_, &items_}) {
      for (const auto& [first, second] : *pairs) {
        Py_VISIT(first.ptr());
        Py_VISIT(second.ptr());
      }
    }
    for (const auto& [dict, _] : dicts_) Py_VISIT(dict.ptr());
    return 0;
  }

 private:
  static constexpr size_t kLine = 64, kWordsOfAnObject = 6;
  using Pair = std::pair<nb::object, nb::object>;
  struct Memory {
    nb::object tensor, storage;
    const uint8_t* data;
    int64_t bytes;
  };

  static nb::object form_of(nb::handle tensor) {
    return nb::make_tuple(nb::getattr(tensor, torch.dtype), nb::getattr(tensor, torch.shape),
                          call_method(tensor, torch.stride));
  }

  static int64_t bytes_in(nb::handle storage) {
    return nb::cast<int64_t>(call_method(storage, torch.nbytes));
  }

  // Of an object, and of `bytes` at whatever its first few words may point to, such as a dict's
  // table or torch's own tensor. These are only ever prefetched, so a wrong guess does no harm.
  void note_lines(nb::handle object, size_t bytes) {
    const char* words[kWordsOfAnObject];
    const size_t size = nb::cast<size_t>(object.type().attr("__basicsize__"));
    const size_t count = std::min(size / sizeof(void*), kWordsOfAnObject);
    std::memcpy(words, object.ptr(), count * sizeof(void*));
    lines_.push_back(object.ptr());
    for (size_t i = sizeof(PyObject) / sizeof(void*); i < count; ++i) {
      const uintptr_t word = reinterpret_cast<uintptr_t>(words[i]);
      for (size_t at = 0; word > UINT32_MAX && at < bytes; at += kLine) {
        lines_.push_back(reinterpret_cast<const void*>(word + at));
      }
    }
  }

  std::vector<const void*> lines_;
  std::vector<Pair> types_, items_, forms_;
  std::vector<std::pair<nb::object, Py_ssize_t>> dicts_;
  std::vector<Memory> memory_;
};

}  // namespace genai_ops

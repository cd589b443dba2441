// What a kernel is: a struct of views and scalars, derived from Kernel, with
//   kName                       its name in Python
//   TP_FIELDS(...)              its arguments; TP_FIELDS_AFTER(Base, ...) adds to a base's
//   check()                     throws unless the shapes agree
//   items()                     the number of independent pieces of work
//   run(team, item)             one piece, for any Team
// and whichever of the defaults below it needs to replace.
#pragma once

#include <string_view>

#include "runtime/view.h"

#define TP_FIELDS(...) \
  void fields(auto& visit) { visit_fields(visit, #__VA_ARGS__, __VA_ARGS__); }
#define TP_FIELDS_AFTER(Base, ...) \
  void fields(auto& visit) { Base::fields(visit), visit_fields(visit, #__VA_ARGS__, __VA_ARGS__); }

namespace treeproj {

// visit(name, field) for each of `names`. A field may have fields of its own.
template <class Visit, class Field, class... Rest>
void visit_fields(Visit& visit, std::string_view names, Field& field, Rest&... rest) {
  const std::string name(names.substr(0, names.find(", ")));
  if constexpr (requires { field.fields(visit); }) {
    field.fields(visit);
  } else {
    visit(name.c_str(), field);
  }
  if constexpr (requires { field.well_formed(); }) {
    if (!field.well_formed()) throw std::invalid_argument(name + " has records of the wrong size");
  }
  if constexpr (sizeof...(Rest) > 0) visit_fields(visit, names.substr(name.size() + 2), rest...);
}

struct Kernel {
  // GPU threads that share an item: 32 (a warp), a larger multiple of it, or 0 for CPU only.
  static constexpr int kLanes = 32;
  // Bytes behind `team.scratch<T>()`: shared memory on a GPU.
  Index scratch_bytes() const { return 0; }
  // A CPU thread gets this many times as much.
  static constexpr int kCpuScratchCopies = 1;
  // Consecutive items that a CPU thread takes at once.
  Index grain() const { return 1; }
  // Throws unless the index tensors stay in bounds. Runs only when they are on the host.
  void check_indices() const {}
  // Throws unless the GPU body takes these arguments.
  void check_for_gpu() const {}
};

template <class... Kernels>
struct KernelList {
  template <class... Others>
  constexpr KernelList<Kernels..., Others...> operator+(KernelList<Others...>) const {
    return {};
  }

  // Calls visit.operator()<K>(index) for each kernel type K.
  template <class Visit>
  static void each(Visit&& visit) {
    int index = 0;
    (visit.template operator()<Kernels>(index++), ...);
  }
};

struct Launch {
  int threads = 1;
  int device = -1;  // -1 is the host
  void* stream = nullptr;
};

// Runs the kernel at `index` of the list in kernels.h. Each backend defines one.
using Backend = void(int index, const void* kernel, const Launch& launch);

}  // namespace treeproj

// One Python function a kernel: name(arguments, backend, threads, stream_of).
#include <pybind11/stl.h>

#include <utility>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "kernels.h"
#include "runtime/arguments.h"
#include "runtime/gpu_team.h"

namespace treeproj {

// clang-format off
namespace baseline { Backend run; }
namespace avx2 { Backend run; }
namespace avx512 { Backend run; }
namespace emulated { Backend run; }
namespace cuda { Backend run; std::string obstacle(int device); }
// clang-format on

namespace {

using NamedBackends = std::vector<std::pair<std::string, Backend*>>;

// The instruction sets that were built and that this CPU has, the best last.
NamedBackends instruction_sets() {
  NamedBackends found{{"baseline", baseline::run}};
#ifdef TP_WITH_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.emplace_back("avx2", avx2::run);
  }
#endif
#ifdef TP_WITH_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    found.emplace_back("avx512", avx512::run);
  }
#endif
  return found;
}

template <class K>
Backend* choose_backend(const std::string& name, int device) {
  static const NamedBackends available = instruction_sets();
  if (device >= 0) {
    require(K::kLanes > 0, "runs on the CPU only");
#ifdef TP_WITH_CUDA
    return cuda::run;
#else
    throw std::runtime_error("treeproj_fast was built without CUDA");
#endif
  }
#ifdef TP_WITH_EMULATED
  if (name == "emulated") return K::kLanes > 0 ? emulated::run : available.back().second;
#endif
  for (const auto& [candidate, backend] : available) {
    if (candidate == name) return backend;
  }
  throw std::invalid_argument("has no backend " + name + " in this build, on this machine");
}

template <class K>
std::pair<K, int> read_kernel(const py::dict& given) {
  K kernel{};
  Arguments arguments(given);
  kernel.fields(arguments);
  const int device = arguments.finish();
  kernel.check();
  return {kernel, device};
}

template <class K>
void call(int index, const py::dict& given, const std::string& backend_name, int threads,
          const py::function& stream_of) try {
  const auto [kernel, device] = read_kernel<K>(given);
  Backend* backend = choose_backend<K>(backend_name, device);
  Launch launch{larger(threads, 1), device, nullptr};
  if (device >= 0) {
    launch.stream = reinterpret_cast<void*>(py::cast<std::uintptr_t>(stream_of(device)));
  }
  const py::gil_scoped_release release;
  if (device < 0) kernel.check_indices();
  if (kernel.items() > 0) backend(index, &kernel, launch);
} catch (const std::invalid_argument& error) {
  throw std::invalid_argument(std::string(K::kName) + ": " + error.what());
}

template <class K>
py::dict describe_launch(const py::dict& given) {
  const Geometry geometry = geometry_of(read_kernel<K>(given).first);
  using namespace py::literals;
  return py::dict("items"_a = geometry.items, "blocks"_a = geometry.blocks,
                  "threads"_a = geometry.threads, "shared_bytes"_a = geometry.shared_bytes);
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void define(py::module_& module) {
  py::dict kernels, geometries;
  Kernels::each([&]<class K>(int index) {
    kernels[K::kName] = py::cpp_function([index](const py::dict& given, const std::string& backend,
                                                 int threads, const py::function& stream_of) {
      call<K>(index, given, backend, threads, stream_of);
    });
    if constexpr (K::kLanes > 0) geometries[K::kName] = py::cpp_function(describe_launch<K>);
  });
  py::list names;
  for (const auto& entry : instruction_sets()) names.append(entry.first);
  module.attr("kernels") = kernels;
  module.attr("geometries") = geometries;
  module.attr("instruction_sets") = names;
  module.attr("compiler") = TP_COMPILER;
  module.attr("cuda_architectures") = TP_CUDA_ARCHITECTURES;
#ifdef TP_WITH_CUDA
  module.def("cuda_obstacle", cuda::obstacle, "Why our kernels cannot run on a GPU, if so.");
#endif
  module.def("trim_heap", trim_heap);
  module.attr("openmp") = bool{TP_OPENMP};
}

}  // namespace
}  // namespace treeproj

PYBIND11_MODULE(_native, module) { treeproj::define(module); }

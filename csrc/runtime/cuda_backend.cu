// Launches any kernel on the caller's device and stream.
#include <cuda_runtime.h>

#include "kernels.h"
#include "runtime/gpu_team.h"

namespace treeproj::cuda {
namespace {

struct Thread {
  __device__ int index() const { return threadIdx.x; }
  __device__ Index block() const { return blockIdx.x; }
  __device__ void sync_warp() { __syncwarp(); }
  __device__ void sync_block() { __syncthreads(); }
  template <class T>
  __device__ T shuffle_xor(T value, int bit) {
    return __shfl_xor_sync(0xffffffffu, value, bit);
  }
};

template <class K>
__global__ void __launch_bounds__(K::kLanes == kWarp ? 4 * kWarp : K::kLanes, 1)
    entry(const __grid_constant__ K kernel, const Geometry geometry) {
  extern __shared__ __align__(16) char shared[];
  Thread thread;
  run_thread(kernel, geometry, thread, shared);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

template <class K>
void start(const K& kernel, const Launch& launch) {
  const Geometry geometry = geometry_of(kernel);
  const DeviceGuard guard(launch.device);
  if (geometry.shared_bytes > 48 * 1024) {
    int most = 0;
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, launch.device));
    require(geometry.shared_bytes <= most, "the input needs more shared memory than this GPU has");
    check(cudaFuncSetAttribute(entry<K>, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  }
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  entry<K><<<geometry.blocks, geometry.threads, geometry.shared_bytes, stream>>>(kernel, geometry);
  check(cudaGetLastError());
}

}  // namespace

std::string obstacle(int device) {
  int previous = 0;
  cudaFuncAttributes attributes;
  cudaError_t status = cudaGetDevice(&previous);
  if (status == cudaSuccess) {
    status = cudaSetDevice(device);
    if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, entry<Activate>);
    cudaSetDevice(previous);
  }
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

void run(int index, const void* kernel, const Launch& launch) {
  Kernels::each([&]<class K>(int candidate) {
    if constexpr (K::kLanes > 0) {
      if (candidate == index) start(*static_cast<const K*>(kernel), launch);
    }
  });
}

}  // namespace treeproj::cuda

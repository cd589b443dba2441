// Tensors as kernels see them. Nothing here knows of torch or Python.
#pragma once

#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>

// Shared helpers must inline: the linker would otherwise keep one copy for all instruction sets.
#ifdef __CUDACC__
#define TP_INLINE __host__ __device__ __forceinline__
#define TP_BODY __device__
#define TP_APART __host__ __device__ __noinline__  // where inlining would spill registers
#else
#define TP_INLINE inline __attribute__((always_inline))
#define TP_BODY
#define TP_APART TP_INLINE
#endif

namespace treeproj {

using Index = std::int64_t;

// The upper half of a float.
struct Bf16 {
  std::uint16_t bits;
};

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
// The widest SIMD pack, in floats. Buffers walked by `each_pack` are padded by this much.
inline constexpr Index kMaxPack = 16;

TP_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
TP_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// A strided tensor whose last axis is contiguous. An absent optional argument is false.
template <class T, int Rank>
struct View {
  T* data = nullptr;
  Index shape[Rank] = {};
  Index stride[Rank] = {};

  TP_INLINE explicit operator bool() const { return data != nullptr; }

  // The address at the leading indices given.
  template <class... Indices>
  TP_INLINE T* row(Indices... indices) const {
    static_assert(sizeof...(Indices) <= Rank);
    Index offset = 0;
    int axis = 0;
    ((offset += static_cast<Index>(indices) * stride[axis++]), ...);
    return data + offset;
  }

  template <class... Indices>
  TP_INLINE T& operator()(Indices... indices) const {
    static_assert(sizeof...(Indices) == Rank);
    return *row(indices...);
  }

  template <class... Sizes>
  bool has_shape(Sizes... sizes) const {
    static_assert(sizeof...(Sizes) == Rank);
    int axis = 0;
    return ((shape[axis++] == static_cast<Index>(sizes)) && ...);
  }
};

// A view that the caller may leave out, or pass as None.
template <class T, int Rank>
struct Optional : View<T, Rank> {};

// Entries that a GPU lane moves in one instruction.
template <class T, int Count>
struct alignas(sizeof(T) * Count) Wide {
  T parts[Count];
};

// Whether every row of a view is made of whole, aligned runs of `count` entries.
template <class T, int Rank>
TP_INLINE bool is_aligned(const View<T, Rank>& view, int count) {
  Index offsets = view.shape[Rank - 1];
  for (int axis = 0; axis + 1 < Rank; ++axis)
    offsets |= view.shape[axis] > 1 ? view.stride[axis] : 0;
  return reinterpret_cast<std::uintptr_t>(view.data) % (count * sizeof(T)) == 0 &&
         offsets % count == 0;
}

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Whether [start, start + count) lies within [0, size).
inline bool within(Index start, Index count, Index size) {
  return start >= 0 && count >= 0 && count <= size && start <= size - count;
}

}  // namespace treeproj

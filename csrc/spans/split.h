// Float32 products on half-precision matrix units. Each row is scaled by a power of two into
// float16's range and written as high + low, which keeps 22 bits. One product of the rows
// [low, high, high] and [high, low, high] then lacks only the product of the lows.
#pragma once

#include "runtime/kernel.h"
#include "runtime/math.h"

namespace treeproj {

template <class Stored>
struct SplitRows : Kernel {
  static constexpr const char* kName = sizeof(Stored) == 4 ? "split" : "split_bf16";
  static constexpr int kLanes = 64;
  static constexpr int kWide = 4;  // entries that a lane moves at once

  View<const Stored, 2> x;
  View<std::int16_t, 3> terms;  // float16: [row, term, column]
  int low_at;                   // which term is the low part, if any; the rest are the high part
  View<float, 1> scales;        // x = scale * (high + low); NaN if the row is not finite

  TP_FIELDS(x, terms, low_at, scales)

  Index items() const { return x.shape[0]; }

  void check() const {
    require(terms.has_shape(items(), terms.shape[1], x.shape[1]) && scales.has_shape(items()),
            "terms and scales must match x");
    require(is_aligned(x, kWide) && is_aligned(terms, kWide), "rows must be aligned");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index row) const {
    const auto* from = reinterpret_cast<const Wide<Stored, kWide>*>(x.row(row));
    const Index count = x.shape[1] / kWide;
    std::int32_t top = 0;  // magnitudes order as their bits do, with NaN last
    team.each(count, [&](Index i) {
      const auto read = from[i];
      for (const Stored& entry : read.parts) {
        top = larger(top, cast<std::int32_t>(load<float>(&entry)) & 0x7fffffff);
      }
    });
    const std::int32_t exponent = larger(team.max(top) >> 23, 16);
    const float factor = cast<float>((268 - exponent) << 23);  // puts the largest in [2^14, 2^15)
    if (team.leader()) scales(row) = exponent == 255 ? NAN : cast<float>((exponent - 14) << 23);
    team.each(count, [&](Index i) {
      const auto read = from[i];
      Wide<std::int16_t, kWide> high, low;
      for (int j = 0; j < kWide; ++j) {
        float rest = load<float>(read.parts + j) * factor;
        high.parts[j] = take_half(rest), low.parts[j] = take_half(rest);
      }
      for (Index term = 0; term < terms.shape[1]; ++term) {
        reinterpret_cast<decltype(low)*>(terms.row(row, term))[i] = term == low_at ? low : high;
      }
    });
  }

 private:
  template <class To, class From>
  TP_INLINE static To cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
  }

  // The bits of the nearest float16, which is taken off `rest`.
  TP_INLINE static std::int16_t take_half(float& rest) {
    const float size = ::fabsf(rest), shifted = size + 0.5f;  // rounds as a subnormal float16 does
    const std::uint32_t rounded = (cast<std::uint32_t>(size) + 0x1000) & ~0x1fffu;
    const bool normal = size >= 0x1p-14f;
    const std::uint32_t sign = cast<std::uint32_t>(rest) >> 16 & 0x8000;
    rest -= ::copysignf(normal ? cast<float>(rounded) : shifted - 0.5f, rest);
    return sign | (normal ? (rounded >> 13) - (112 << 10) : cast<std::uint32_t>(shifted) & 0x7ff);
  }
};

// out = product * row scale * column scale + bias. It may be in place.
struct Rescale : Kernel {
  static constexpr const char* kName = "rescale";
  static constexpr int kLanes = 64;
  static constexpr int kWide = 4;

  View<const float, 2> product;
  View<const float, 1> row_scales, column_scales;
  Optional<const float, 1> bias;
  View<float, 2> out;

  TP_FIELDS(product, row_scales, column_scales, bias, out)

  Index items() const { return product.shape[0]; }
  TP_INLINE Index width() const { return product.shape[1]; }

  void check() const {
    require(out.has_shape(items(), width()) && row_scales.has_shape(items()) &&
                column_scales.has_shape(width()) && (!bias || bias.has_shape(width())),
            "the scales, bias and out must match product");
    require(is_aligned(product, kWide) && is_aligned(out, kWide), "rows must be aligned");
  }

  template <class Team>
  TP_BODY void run(Team& team, Index row) const {
    using Floats = Wide<float, kWide>;
    const float scale = row_scales(row);
    team.each(width() / kWide, [&](Index i) {
      Floats values = reinterpret_cast<const Floats*>(product.row(row))[i];
      for (int j = 0; j < kWide; ++j) {
        const Index column = i * kWide + j;
        values.parts[j] =
            values.parts[j] * column_scales(column) * scale + (bias ? bias(column) : 0.0f);
      }
      reinterpret_cast<Floats*>(out.row(row))[i] = values;
    });
  }
};

}  // namespace treeproj

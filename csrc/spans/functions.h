// The activation functions, chosen by number at run time and inlined into a kernel's loop.
#pragma once

#include "runtime/math.h"

namespace treeproj {

// In the order of ACTIVATIONS in models/blocks.py.
enum Function { kRelu, kGelu, kGeluTanh, kSilu, kSigmoid, kIdentity, kFunctions };

inline void check_function(int function) {
  require(function >= 0 && function < kFunctions, "the function is unknown");
}

// body(f), where f maps a float or a pack.
template <class Body>
TP_BODY void with_function(int function, Body&& body) {
  switch (function) {
    case kRelu:
      return body([](auto x) { return larger(decltype(x){}, x); });
    case kGelu:
      return body([](auto x) { return x * normal_cdf(x); });
    case kGeluTanh:  // (1 + tanh z) / 2 is the logistic function of 2z
      return body([](auto x) {
        return x / (1.0f + exponential(x * (x * x * -0.0713548163f - 1.59576912f)));
      });
    case kSilu:
      return body([](auto x) { return x / (1.0f + exponential(-x)); });
    case kSigmoid:
      return body([](auto x) { return 1.0f / (1.0f + exponential(-x)); });
    default:
      return body([](auto x) { return x; });
  }
}

// cap * tanh(x / cap). Near 0, where the exponential form cancels, by its series.
template <class V>
TP_INLINE V soft_cap(V x, float cap) {
  const V z = x * (1.0f / cap), s = z * z;
  const V series = (((s * (62.0f / 2835) - 17.0f / 315) * s + 2.0f / 15) * s - 1.0f / 3) * s + 1.0f;
  return s < 0.0625f ? x * series : cap - 2.0f * cap / (exponential(2.0f * z) + 1.0f);
}

}  // namespace treeproj

// Several ATen kernels trust their callers, and read past a tensor that is too short. These checks raise instead.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace shapetrace {

using at::IntArrayRef;
using at::Tensor;
using Optional = std::optional<Tensor>;

inline bool given(const Optional& tensor) {
  return tensor.has_value() && tensor->defined();
}

inline void check_real(const Tensor& tensor, const char* name) {
  TORCH_CHECK(tensor.defined(), name, " must be a tensor");
  TORCH_CHECK(tensor.is_cpu() || tensor.is_cuda(), name, " must be on cpu or cuda, got ", tensor.device());
  TORCH_CHECK(
      tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(), name, " must be a dense tensor");
}

inline void check_beside(const Tensor& tensor, const char* name, const Tensor& input) {
  check_real(tensor, name);
  TORCH_CHECK(tensor.device() == input.device(), name, " must be on ", input.device(), ", got ", tensor.device());
}

inline void check_rank(const Tensor& tensor, const char* name, int64_t least, int64_t most) {
  check_real(tensor, name);
  TORCH_CHECK(
      least <= tensor.dim() && tensor.dim() <= most,
      name, " must have ", least, " to ", most, " dimensions, got ", tensor.sizes());
}

inline void check_shape(const Tensor& tensor, const char* name, IntArrayRef shape, const Tensor& input) {
  check_beside(tensor, name, input);
  TORCH_CHECK(tensor.sizes() == shape, name, " must have shape ", shape, ", got ", tensor.sizes());
}

inline void check_dtype(const Tensor& tensor, const char* name, const Tensor& input) {
  TORCH_CHECK(
      tensor.scalar_type() == input.scalar_type(), name, " must be ", input.scalar_type(), ", got ", tensor.scalar_type());
}

inline void check_gradient(const Tensor& gradient, IntArrayRef shape, const Tensor& input) {
  check_shape(gradient, "the gradient", shape, input);
  check_dtype(gradient, "the gradient", input);
}

// A weight or a statistic, if given, without gaps: kernels walk its memory and ignore its strides.
inline Optional packed(const Optional& tensor, const char* name, IntArrayRef shape, const Tensor& input) {
  if (!given(tensor)) {
    return std::nullopt;
  }
  check_shape(*tensor, name, shape, input);
  return tensor->contiguous();
}

// One value for each spatial axis, from a list that may give one for all. The limit keeps the arithmetic in range.
inline std::vector<int64_t> per_axis(IntArrayRef values, const char* name, size_t axes, int64_t least) {
  TORCH_CHECK(values.size() == 1 || values.size() == axes, name, " must hold 1 or ", axes, " values, got ", values);
  for (int64_t value : values) {
    TORCH_CHECK(least <= value && value <= INT32_MAX, name, " must be from ", least, " to 2^31 - 1, got ", values);
  }
  return values.size() == axes ? values.vec() : std::vector<int64_t>(axes, values[0]);
}

} // namespace shapetrace

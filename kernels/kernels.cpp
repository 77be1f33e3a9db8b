// Real kernels behind checked arguments. Each op has the schema of the ATen op of its name, and calls that op through
// the dispatcher, so one source serves CPU and CUDA and needs no CUDA toolkit.

#include <ATen/ops/_adaptive_avg_pool2d_backward.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/cudnn_batch_norm.h>
#include <ATen/ops/cudnn_batch_norm_backward.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/hardswish_backward.h>
#include <ATen/ops/hardtanh_backward.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/native_dropout_backward.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/threshold_backward.h>
#include <torch/library.h>

#include "checks.h"

namespace shapetrace {
namespace {

using Mask = std::array<bool, 3>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

// Convolution

// The output's shape. It is worked out here only to refuse a gradient of another shape.
std::vector<int64_t> check_convolution(
    const Tensor& input, const Tensor& weight, IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
    bool transposed, IntArrayRef output_padding, int64_t groups) {
  check_rank(input, "input", 3, 5);
  check_beside(weight, "weight", input);
  check_dtype(weight, "weight", input);
  TORCH_CHECK(weight.dim() == input.dim(), "weight must have ", input.dim(), " dimensions, got ", weight.sizes());
  TORCH_CHECK(
      groups > 0 && groups <= weight.size(0) && weight.size(0) % groups == 0,
      "groups must divide ", weight.size(0), ", got ", groups);
  const int64_t channels = transposed ? weight.size(0) : weight.size(1) * groups;
  TORCH_CHECK(input.size(1) == channels, "input must have ", channels, " channels, got ", input.sizes());

  const size_t axes = input.dim() - 2;
  const auto steps = per_axis(stride, "stride", axes, 1), pads = per_axis(padding, "padding", axes, 0);
  const auto gaps = per_axis(dilation, "dilation", axes, 1), extra = per_axis(output_padding, "output_padding", axes, 0);
  std::vector<int64_t> shape{input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  TORCH_CHECK(channels > 0 && shape[1] > 0, "weight must not be empty, got ", weight.sizes());
  for (size_t axis = 0; axis < axes; ++axis) {
    const int64_t size = input.size(axis + 2), kernel = weight.size(axis + 2), span = gaps[axis] * (kernel - 1) + 1;
    TORCH_CHECK(kernel > 0, "weight must not be empty, got ", weight.sizes());
    TORCH_CHECK(size > 0 || input.size(0) == 0, "only the batch may be empty, got ", input.sizes());
    const int64_t room = transposed ? (size - 1) * steps[axis] - 2 * pads[axis] + span + extra[axis] - 1
                                    : size + 2 * pads[axis] - span;
    TORCH_CHECK(room >= 0, "weight ", weight.sizes(), " leaves no output for input ", input.sizes());
    shape.push_back((transposed ? room : room / steps[axis]) + 1);
  }
  return shape;
}

Tensor convolution(
    const Tensor& input, const Tensor& weight, const Optional& bias, IntArrayRef stride, IntArrayRef padding,
    IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups) {
  const auto shape = check_convolution(input, weight, stride, padding, dilation, transposed, output_padding, groups);
  return at::convolution(
      input, weight, packed(bias, "bias", shape[1], input), stride, padding, dilation, transposed, output_padding, groups);
}

Three convolution_backward(
    const Tensor& gradient, const Tensor& input, const Tensor& weight, at::OptionalIntArrayRef bias_sizes,
    IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding,
    int64_t groups, Mask mask) {
  const auto shape = check_convolution(input, weight, stride, padding, dilation, transposed, output_padding, groups);
  check_gradient(gradient, shape, input);
  // For an empty batch the kernel makes the bias gradient from bias_sizes alone.
  TORCH_CHECK(!mask[2] || input.size(0) > 0 || bias_sizes.has_value(), "an empty batch needs bias_sizes");
  return at::convolution_backward(
      gradient, input, weight, bias_sizes, stride, padding, dilation, transposed, output_padding, groups, mask);
}

// Batch norm

void check_batch(const Tensor& input) {
  check_real(input, "input");
  TORCH_CHECK(input.dim() >= 2, "input must have a batch and a channel dimension, got ", input.sizes());
  TORCH_CHECK(input.numel() > 0, "input must not be empty, got ", input.sizes());
}

Optional per_channel(const Optional& tensor, const char* name, const Tensor& input) {
  return packed(tensor, name, input.size(1), input);
}

// Running statistics are written to, so a packed copy will not do.
void check_running(const Optional& mean, const Optional& variance, bool training, const Tensor& input) {
  TORCH_CHECK(given(mean) == given(variance), "running_mean and running_var must be given together");
  TORCH_CHECK(training || given(mean), "eval mode needs running_mean and running_var");
  if (given(mean)) {
    check_shape(*mean, "running_mean", input.size(1), input);
    check_shape(*variance, "running_var", input.size(1), input);
    TORCH_CHECK(mean->is_contiguous() && variance->is_contiguous(), "running statistics must be contiguous");
  }
}

void check_cudnn(const Tensor& input) {
  check_batch(input);
  TORCH_CHECK_NOT_IMPLEMENTED(input.is_cuda(), "cuDNN has no kernel for the CPU backend");
}

Three native_batch_norm(
    const Tensor& input, const Optional& weight, const Optional& bias, const Optional& running_mean,
    const Optional& running_var, bool training, double momentum, double eps) {
  check_batch(input);
  check_running(running_mean, running_var, training, input);
  return at::native_batch_norm(
      input, per_channel(weight, "weight", input), per_channel(bias, "bias", input), running_mean, running_var, training,
      momentum, eps);
}

Three native_batch_norm_backward(
    const Tensor& gradient, const Tensor& input, const Optional& weight, const Optional& running_mean,
    const Optional& running_var, const Optional& save_mean, const Optional& save_invstd, bool training, double eps,
    Mask mask) {
  check_batch(input);
  check_gradient(gradient, input.sizes(), input);
  check_running(running_mean, running_var, training, input);
  TORCH_CHECK(!training || (given(save_mean) && given(save_invstd)), "training needs save_mean and save_invstd");
  const auto saved = [&](const Optional& statistic, const char* name) {
    const bool unused = !training && given(statistic) && statistic->dim() == 1 && statistic->numel() == 0;
    return unused ? packed(statistic, name, int64_t{0}, input) : per_channel(statistic, name, input);
  };
  return at::native_batch_norm_backward(
      gradient, input, per_channel(weight, "weight", input), running_mean, running_var, saved(save_mean, "save_mean"),
      saved(save_invstd, "save_invstd"), training, eps, mask);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> cudnn_batch_norm(
    const Tensor& input, const Tensor& weight, const Optional& bias, const Optional& running_mean,
    const Optional& running_var, bool training, double momentum, double eps) {
  check_cudnn(input);
  check_real(weight, "weight");
  check_running(running_mean, running_var, training, input);
  return at::cudnn_batch_norm(
      input, *per_channel(weight, "weight", input), per_channel(bias, "bias", input), running_mean, running_var, training,
      momentum, eps);
}

// The input comes first here, and second in the native op.
Three cudnn_batch_norm_backward(
    const Tensor& input, const Tensor& gradient, const Tensor& weight, const Optional& running_mean,
    const Optional& running_var, const Optional& save_mean, const Optional& save_var, double eps, const Tensor& reserve) {
  check_cudnn(input);
  check_gradient(gradient, input.sizes(), input);
  check_real(weight, "weight");
  check_running(running_mean, running_var, true, input);
  check_beside(reserve, "reserveSpace", input);
  TORCH_CHECK(given(save_mean) && given(save_var), "save_mean and save_var must be given");
  return at::cudnn_batch_norm_backward(
      input, gradient, *per_channel(weight, "weight", input), running_mean, running_var,
      per_channel(save_mean, "save_mean", input), per_channel(save_var, "save_var", input), eps, reserve.contiguous());
}

// Layer norm

// The shape of the statistics.
std::vector<int64_t> check_layers(const Tensor& input, IntArrayRef normalized) {
  check_real(input, "input");
  const int64_t outer = input.dim() - static_cast<int64_t>(normalized.size());
  TORCH_CHECK(
      !normalized.empty() && outer >= 0 && input.sizes().slice(outer) == normalized,
      "input must end in normalized_shape ", normalized, ", got ", input.sizes());
  auto shape = input.sizes().slice(0, outer).vec();
  shape.resize(input.dim(), 1);
  return shape;
}

Three native_layer_norm(
    const Tensor& input, IntArrayRef normalized, const Optional& weight, const Optional& bias, double eps) {
  check_layers(input, normalized);
  return at::native_layer_norm(
      input, normalized, packed(weight, "weight", normalized, input), packed(bias, "bias", normalized, input), eps);
}

Three native_layer_norm_backward(
    const Tensor& gradient, const Tensor& input, IntArrayRef normalized, const Tensor& mean, const Tensor& rstd,
    const Optional& weight, const Optional& bias, Mask mask) {
  const auto statistics = check_layers(input, normalized);
  check_gradient(gradient, input.sizes(), input);
  check_shape(mean, "mean", statistics, input);
  check_shape(rstd, "rstd", statistics, input);
  TORCH_CHECK(!mask[1] || given(weight), "output_mask asks for the gradient of an absent weight");
  TORCH_CHECK(!mask[2] || given(bias), "output_mask asks for the gradient of an absent bias");
  return at::native_layer_norm_backward(
      gradient, input, normalized, mean.contiguous(), rstd.contiguous(), packed(weight, "weight", normalized, input),
      packed(bias, "bias", normalized, input), mask);
}

// Activations and dropout. Most elementwise kernels broadcast, and check shapes and dtypes themselves.

void check_pair(const Tensor& gradient, const Tensor& input) {
  check_real(gradient, "the gradient");
  check_real(input, "input");
}

Tensor gelu_backward(const Tensor& gradient, const Tensor& input, std::string_view approximate) {
  check_real(input, "input");
  check_gradient(gradient, input.sizes(), input); // oneDNN's kernel does not broadcast, and crashes
  return at::gelu_backward(gradient, input, approximate);
}

Tensor hardswish_backward(const Tensor& gradient, const Tensor& input) {
  check_pair(gradient, input);
  return at::hardswish_backward(gradient, input);
}

Tensor hardtanh_backward(const Tensor& gradient, const Tensor& input, const at::Scalar& low, const at::Scalar& high) {
  check_pair(gradient, input);
  return at::hardtanh_backward(gradient, input, low, high);
}

Tensor threshold_backward(const Tensor& gradient, const Tensor& input, const at::Scalar& threshold) {
  check_pair(gradient, input);
  return at::threshold_backward(gradient, input, threshold);
}

std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double p, std::optional<bool> training) {
  check_real(input, "input");
  TORCH_CHECK(0 <= p && p <= 1, "p must be from 0 to 1, got ", p);
  return at::native_dropout(input, p, training);
}

Tensor native_dropout_backward(const Tensor& gradient, const Tensor& mask, double scale) {
  check_pair(gradient, mask);
  return at::native_dropout_backward(gradient, mask, scale);
}

template <Tensor (*kernel)(const Tensor&, const Tensor&, int64_t, at::ScalarType)>
Tensor softmax_backward(const Tensor& gradient, const Tensor& output, int64_t dim, at::ScalarType input_dtype) {
  check_real(output, "output");
  check_gradient(gradient, output.sizes(), output);
  return kernel(gradient, output, dim, input_dtype);
}

// Pooling and embedding

Tensor adaptive_avg_pool2d_backward(const Tensor& gradient, const Tensor& input) {
  check_rank(input, "input", 3, 4);
  check_rank(gradient, "the gradient", input.dim(), input.dim());
  TORCH_CHECK(input.size(-2) > 0 && input.size(-1) > 0, "input must have a height and a width, got ", input.sizes());
  auto shape = input.sizes().slice(0, input.dim() - 2).vec();
  shape.insert(shape.end(), {gradient.size(-2), gradient.size(-1)});
  check_gradient(gradient, shape, input);
  return at::_adaptive_avg_pool2d_backward(gradient, input);
}

Tensor embedding_dense_backward(
    const Tensor& gradient, const Tensor& indices, int64_t rows, int64_t padding_idx, bool scale_by_frequency) {
  check_real(indices, "indices");
  check_rank(gradient, "the gradient", indices.dim() + 1, indices.dim() + 1);
  auto shape = indices.sizes().vec();
  shape.push_back(gradient.size(-1));
  check_shape(gradient, "the gradient", shape, indices);
  TORCH_CHECK(
      indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt,
      "indices must be int32 or int64, got ", indices.scalar_type());
  TORCH_CHECK(rows >= 0, "num_weights must not be negative, got ", rows);
  if (indices.numel() > 0) {
    const int64_t least = indices.min().item().toLong(), most = indices.max().item().toLong();
    TORCH_CHECK(0 <= least && most < rows, "indices must be from 0 to ", rows - 1, ", got ", least, " to ", most);
  }
  return at::embedding_dense_backward(gradient, indices, rows, padding_idx, scale_by_frequency);
}

} // namespace

TORCH_LIBRARY(shapetrace_kernels, m) {
  m.def(
      "convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
      "bool transposed, int[] output_padding, int groups) -> Tensor",
      &convolution);
  m.def(
      "convolution_backward(Tensor grad_output, Tensor input, Tensor weight, int[]? bias_sizes, int[] stride, "
      "int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, bool[3] output_mask) "
      "-> (Tensor, Tensor, Tensor)",
      &convolution_backward);
  m.def(
      "native_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, "
      "bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
      &native_batch_norm);
  m.def(
      "native_batch_norm_backward(Tensor grad_out, Tensor input, Tensor? weight, Tensor? running_mean, "
      "Tensor? running_var, Tensor? save_mean, Tensor? save_invstd, bool train, float eps, bool[3] output_mask) "
      "-> (Tensor, Tensor, Tensor)",
      &native_batch_norm_backward);
  m.def(
      "cudnn_batch_norm(Tensor input, Tensor weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, "
      "bool training, float exponential_average_factor, float epsilon) -> (Tensor, Tensor, Tensor, Tensor)",
      &cudnn_batch_norm);
  m.def(
      "cudnn_batch_norm_backward(Tensor input, Tensor grad_output, Tensor weight, Tensor? running_mean, "
      "Tensor? running_var, Tensor? save_mean, Tensor? save_var, float epsilon, Tensor reserveSpace) "
      "-> (Tensor, Tensor, Tensor)",
      &cudnn_batch_norm_backward);
  m.def(
      "native_layer_norm(Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias, float eps) "
      "-> (Tensor, Tensor, Tensor)",
      &native_layer_norm);
  m.def(
      "native_layer_norm_backward(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor mean, Tensor rstd, "
      "Tensor? weight, Tensor? bias, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
      &native_layer_norm_backward);
  m.def("gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor", &gelu_backward);
  m.def("hardswish_backward(Tensor grad_output, Tensor self) -> Tensor", &hardswish_backward);
  m.def("hardtanh_backward(Tensor grad_output, Tensor self, Scalar min_val, Scalar max_val) -> Tensor", &hardtanh_backward);
  m.def("threshold_backward(Tensor grad_output, Tensor self, Scalar threshold) -> Tensor", &threshold_backward);
  m.def("native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)", &native_dropout);
  m.def("native_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor", &native_dropout_backward);
  m.def(
      "_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor",
      &softmax_backward<at::_softmax_backward_data>);
  m.def(
      "_log_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor",
      &softmax_backward<at::_log_softmax_backward_data>);
  m.def("_adaptive_avg_pool2d_backward(Tensor grad_output, Tensor self) -> Tensor", &adaptive_avg_pool2d_backward);
  m.def(
      "embedding_dense_backward(Tensor grad_output, Tensor indices, int num_weights, int padding_idx, "
      "bool scale_grad_by_freq) -> Tensor",
      &embedding_dense_backward);
}

} // namespace shapetrace

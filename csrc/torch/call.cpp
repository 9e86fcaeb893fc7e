#include "csrc/torch/call.h"

#include <array>
#include <cmath>

namespace tccl {
namespace {

enum class Kind : uint8_t { FLOAT, INTEGER, BOOLEAN, OPAQUE };

struct ElementType {
  tccl_dtype dtype = TCCL_BYTE;
  Kind kind = Kind::OPAQUE;
  size_t bytes = 1;
};

// The core's types bear torch's names.
ElementType find_element_type(const std::string &torch_name) {
#define TCCL_MATCH(NAME, name, stored, accumulated, KIND) \
  std::pair(#name, ElementType{.dtype = TCCL_##NAME, .kind = Kind::KIND, .bytes = sizeof(stored)}),
  for (const auto &[name, type] : std::array{TCCL_DTYPES(TCCL_MATCH)}) {
    if (torch_name == name) return type;
  }
#undef TCCL_MATCH
  return {};
}

const ElementType &element_type(at::ScalarType type) {
  static const auto by_scalar_type = [] {
    std::array<ElementType, c10::NumScalarTypes> table;
    for (size_t index = 0; index < table.size(); ++index) {
      const auto real = c10::toRealValueType(static_cast<at::ScalarType>(index));
      const bool plain = c10::isFloatingType(real) || c10::isIntegralType(real, true);
      if (plain) table.at(index) = find_element_type(std::string(c10::getDtypeNames(real).first));
    }
    return table;
  }();
  return by_scalar_type.at(static_cast<size_t>(type));
}

// The core's operator, and its name.
std::pair<tccl_op, const char *> find_operator(const Request &request) {
  switch (request.op->op_) {
#define TCCL_MATCH(NAME)     \
  case c10d::ReduceOp::NAME: \
    return {TCCL_##NAME, #NAME};
    TCCL_OPS(TCCL_MATCH)
#undef TCCL_MATCH
    default:
      C10_THROW_ERROR(ValueError, c10::str("tccl ", request.name(), ": op is not a reduction"));
  }
}

// Null if `op` suits the tensor, else the dtypes that it does suit.
const char *unmet_expectation(tccl_op op, const at::Tensor &tensor) {
  const Kind kind = element_type(tensor.scalar_type()).kind;
  if (op == TCCL_BAND || op == TCCL_BOR || op == TCCL_BXOR) {
    return kind == Kind::INTEGER || kind == Kind::BOOLEAN ? nullptr : "an integer type or bool";
  }
  if (kind == Kind::OPAQUE) return "an integer type or a float type of at least 16 bits";
  if (tensor.is_complex()) return op == TCCL_SUM || op == TCCL_AVG ? nullptr : "a real type";
  const bool scales = op == TCCL_AVG || op == TCCL_PREMUL_SUM;
  return scales && kind == Kind::BOOLEAN ? "an integer or float type" : nullptr;
}

const c10d::NCCLPreMulSumSupplement *premul_supplement(const Request &request) {
  if (request.op == nullptr || request.op->op_ != c10d::ReduceOp::PREMUL_SUM) return nullptr;
  const auto *supplement = request.op->supplement_.get();
  TORCH_CHECK_VALUE(supplement != nullptr, "tccl ", request.name(),
                    ": op is PREMUL_SUM without a factor, expected ReduceOp.PREMUL_SUM(factor)");
  return static_cast<const c10d::NCCLPreMulSumSupplement *>(supplement);
}

// Reading a factor on the tensors' own GPU here would stall the host, and freeze it in a graph.
bool factor_stays_on_gpu(const Request &request) {
  const at::Tensor factor = factor_tensor(request);
  return factor.defined() && factor.is_cuda() && factor.device() == request.sample().device();
}

double host_factor(const c10d::NCCLPreMulSumSupplement &supplement) {
  const at::Tensor &tensor = supplement.tensor_factor;
  return tensor.defined() ? tensor.item<double>() : supplement.double_factor;
}

}  // namespace

std::pair<tccl_dtype, size_t> core_type(at::ScalarType type) {
  return {element_type(type).dtype, element_type(type).bytes};
}

void validate_reduction(const Request &request) {
  if (request.op == nullptr) return;
  const at::Tensor &sample = request.sample();
  const auto [op, op_name] = find_operator(request);
  const char *expected = unmet_expectation(op, sample);
  TORCH_CHECK_TYPE(expected == nullptr, "tccl ", request.name(), ": op ", op_name,
                   " cannot reduce ", request.input.name, " of dtype ", dtype_name(sample),
                   ", expected ", expected);
  const auto *supplement = premul_supplement(request);
  if (supplement == nullptr || sample.is_floating_point()) return;
  const bool whole = factor_stays_on_gpu(request) ? !supplement->tensor_factor.is_floating_point()
                                                  : std::fmod(host_factor(*supplement), 1) == 0;
  TORCH_CHECK_VALUE(whole, "tccl ", request.name(), ": op PREMUL_SUM on integers expected a whole ",
                    "factor (on the GPU, one of an integer dtype)");
}

at::Tensor factor_tensor(const Request &request) {
  const auto *supplement = premul_supplement(request);
  return supplement == nullptr ? at::Tensor() : supplement->tensor_factor;
}

Call::Call(const tccl_group *group, const Request &request, bool in_batch)
    : counts_(request.counts),
      send_counts_(request.send_counts),
      output_(request.output.tensors, !in_batch),
      in_place_(request.is_in_place()) {
  const bool widens = request.widens();
  const at::Tensor &sample = widens ? request.input.tensors.front() : request.sample();
  const ElementType &type = element_type(sample.scalar_type());
  const uint64_t scale = sample.itemsize() / type.bytes;
  call_.collective = request.collective;
  call_.dtype = type.dtype;
  call_.root = static_cast<int>(request.root);
  call_.count = request.count * scale;
  for (uint64_t &count : counts_) count *= scale;
  for (uint64_t &count : send_counts_) count *= scale;
  call_.flags = (request.alone ? TCCL_CALL_ALONE : 0) | (widens ? TCCL_CALL_WIDEN : 0);
  call_.norm = request.norm;
  call_.quantization = request.quantization;
  call_.pacing = request.pacing;
  if (request.op != nullptr) set_operator(request);
  if (in_place_) return;
  input_ = Buffer(request.input.tensors, !in_batch);
  const auto overlaps = [&] {
    const tccl_call call = view();
    return tccl_call_overlaps(group, &call);
  };
  if (output_.blocks() != nullptr && overlaps()) output_.use_temporary();
  if (overlaps()) input_.use_temporary();
}

tccl_call Call::view() const {
  tccl_call call = call_;
  call.input = (in_place_ ? output_ : input_).data();
  call.output = output_.data();
  lists_ = {.inputs = input_.blocks(), .outputs = output_.blocks()};
  if (lists_.inputs != nullptr || lists_.outputs != nullptr) call.lists = &lists_;
  call.counts = counts_.empty() ? nullptr : counts_.data();
  call.send_counts = send_counts_.empty() ? nullptr : send_counts_.data();
  return call;
}

void Call::set_operator(const Request &request) {
  call_.op = find_operator(request).first;
  const auto *supplement = premul_supplement(request);
  if (supplement == nullptr) return;
  if (factor_stays_on_gpu(request)) {
    factor_ = supplement->tensor_factor.detach().to(at::kDouble).resolve_neg();
    call_.factor_at = factor_.const_data_ptr<double>();
  } else {
    call_.factor = host_factor(*supplement);
  }
}

c10::SmallVector<tccl_call, 1> views_of(const Calls &calls) {
  c10::SmallVector<tccl_call, 1> views;
  for (const Call &call : calls) views.push_back(call.view());
  return views;
}

}  // namespace tccl

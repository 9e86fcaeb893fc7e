#include "call.h"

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

struct Operator {
  tccl_op op;
  const char *name;
};

Operator find_operator(const Request &request) {
  switch (request.op->op_) {
#define TCCL_MATCH(NAME)     \
  case c10d::ReduceOp::NAME: \
    return {.op = TCCL_##NAME, .name = #NAME};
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

const uint64_t *scaled(Counts &counts, uint64_t scale) {
  for (uint64_t &count : counts) count *= scale;
  return counts.empty() ? nullptr : counts.data();
}

}  // namespace

void validate_reduction(const Request &request) {
  if (request.op == nullptr) return;
  const at::Tensor &sample = request.sample();
  const auto [op, op_name] = find_operator(request);
  const char *expected = unmet_expectation(op, sample);
  TORCH_CHECK_TYPE(expected == nullptr, "tccl ", request.name(), ": op ", op_name,
                   " cannot reduce ", request.input.name, " of dtype torch.",
                   c10::getDtypeNames(sample.scalar_type()).first, ", expected ", expected);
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

Call::Call(const tccl_group *group, const Request &request)
    : counts_(request.counts),
      send_counts_(request.send_counts),
      output_(request.output.tensors),
      in_place_(request.is_in_place()) {
  const at::Tensor &sample = request.sample();
  const ElementType &type = element_type(sample.scalar_type());
  const uint64_t scale = sample.itemsize() / type.bytes;
  call_.collective = request.collective;
  call_.dtype = type.dtype;
  call_.root = static_cast<int>(request.root);
  call_.count = request.count * scale;
  call_.counts = scaled(counts_, scale);
  call_.send_counts = scaled(send_counts_, scale);
  call_.output = output_.data();
  call_.norm = request.norm;
  call_.pacing = request.pacing;
  if (request.op != nullptr) set_operator(request);
  if (in_place_) {
    call_.input = output_.data();
    return;
  }
  input_ = Buffer(request.input.tensors);
  call_.input = input_.data();
  if (tccl_call_overlaps(group, &call_)) {
    input_.use_temporary();
    call_.input = input_.data();
  }
}

void Call::set_operator(const Request &request) {
  call_.op = find_operator(request).op;
  const auto *supplement = premul_supplement(request);
  if (supplement == nullptr) return;
  if (factor_stays_on_gpu(request)) {
    factor_ = supplement->tensor_factor.detach().to(at::kDouble).resolve_neg();
    call_.factor_at = factor_.const_data_ptr<double>();
  } else {
    call_.factor = host_factor(*supplement);
  }
}

}  // namespace tccl

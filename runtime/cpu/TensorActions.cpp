// Copies, matrix products and embeddings, written straight to their outputs.

#include "runtime/cpu/Actions.h"
#include "runtime/cpu/Tensors.h"
#include "runtime/cpu/Widening.h"
#include "runtime/program/Error.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/mul.h>

namespace dsx {

void runCopy(const Task &task) {
  const proto::Copy &copy = task.instruction.copy();
  bool adds = copy.has_add_when() && task.conditions[copy.add_when()];
  at::Tensor output = toTensor(task.outputs[0]);
  if (task.inputs.empty()) {
    if (!adds)
      output.zero_();
    return;
  }
  at::Tensor input = toTensor(task.inputs[0]).expand(output.sizes());
  bool scales = copy.has_scale() && copy.scale() != 1;
  if (adds)
    output.add_(input, scales ? at::Scalar(copy.scale()) : at::Scalar(1));
  else if (scales)
    at::mul_out(output, input, at::native::wrapped_scalar_tensor(copy.scale()));
  else
    output.copy_(input);
}

/// `addend` may be undefined, or `output` itself.
static void multiply(const at::Tensor &lhs, const at::Tensor &rhs,
                     const at::Tensor &addend, at::Tensor &output) {
  bool batched = output.dim() == 3;
  if (!addend.defined())
    batched ? at::bmm_out(output, lhs, rhs) : at::mm_out(output, lhs, rhs);
  else if (addend.is_same(output))
    batched ? output.baddbmm_(lhs, rhs) : output.addmm_(lhs, rhs);
  else
    batched ? at::baddbmm_out(output, addend, lhs, rhs)
            : at::addmm_out(output, addend, lhs, rhs);
}

void runMatmul(const Task &task) {
  at::Tensor lhs = toTensor(task.inputs[0]);
  at::Tensor rhs = toTensor(task.inputs[1]);
  at::Tensor output = toTensor(task.outputs[0]);
  // The out= forms would resize an output that does not fit.
  int64_t rank = output.dim();
  if (rank < 2 || rank > 3 || lhs.dim() != rank || rhs.dim() != rank ||
      lhs.size(0) != output.size(0) || lhs.size(-2) != output.size(-2) ||
      rhs.size(-1) != output.size(-1))
    fail("cannot multiply ", lhs.sizes(), " by ", rhs.sizes(), " into ",
         output.sizes());

  at::Tensor addend;
  if (task.inputs.size() == 3) {
    addend = toTensor(task.inputs[2]);
    if (task.inputs[2].data == task.outputs[0].data &&
        addend.sizes() == output.sizes() &&
        addend.strides() == output.strides())
      addend = output;
  }
  if (getProductType(output.scalar_type()) == output.scalar_type())
    return multiply(lhs, rhs, addend, output);
  lendWideMatrices({lhs, rhs, output}, [&](at::TensorList wide) {
    at::Tensor sum = wide[2];
    multiply(wide[0].copy_(lhs), wide[1].copy_(rhs),
             addend.defined() ? sum.copy_(addend) : addend, sum);
    output.copy_(sum);
  });
}

/// The indices as a flat list, checked against the rows of `table`.
static at::Tensor readIndices(const Operand &operand, const at::Tensor &table,
                              const at::Tensor &rows) {
  at::Tensor indices = toTensor(operand).to(at::kLong).contiguous().view(-1);
  if (table.dim() != 2 || rows.numel() != indices.numel() * table.size(1))
    fail(indices.numel(), " rows of the table ", table.sizes(),
         " do not make a tensor of shape ", rows.sizes());
  for (int64_t index :
       std::span(indices.const_data_ptr<int64_t>(), indices.numel()))
    if (index < 0 || index >= table.size(0))
      fail("index ", index, " is out of range for an embedding of ",
           table.size(0), " rows");
  return indices;
}

void runEmbedding(const Task &task) {
  at::Tensor table = toTensor(task.inputs[0]);
  at::Tensor output = toTensor(task.outputs[0]);
  at::Tensor indices = readIndices(task.inputs[1], table, output);
  if (output.is_contiguous()) {
    at::Tensor rows = output.view({indices.numel(), table.size(1)});
    at::index_select_out(rows, table, 0, indices);
  } else {
    output.copy_(table.index_select(0, indices).view(output.sizes()));
  }
}

void runEmbeddingGrad(const Task &task) {
  at::Tensor grad = toTensor(task.inputs[0]);
  at::Tensor table = toTensor(task.outputs[0]);
  at::Tensor indices = readIndices(task.inputs[1], table, grad);
  at::Tensor rows = grad.reshape({indices.numel(), table.size(1)});
  const proto::EmbeddingGrad &action = task.instruction.embedding_grad();
  // Putting one row back is cheaper than sifting all the gradients.
  at::Tensor padding;
  if (action.has_padding() && action.padding() >= 0)
    padding = table[action.padding()].clone();
  table.index_add_(0, indices, rows);
  if (padding.defined())
    table[action.padding()].copy_(padding);
}

} // namespace dsx

// Copies, matmuls and embeddings, written straight to their outputs.

#include "runtime/libtorch/Actions.h"

#include "runtime/program/Error.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/mul.h>

namespace dsx {

void runCopy(const TensorTask &task) {
  const proto::Copy &copy = task.instruction.copy();
  bool adds = copy.has_add_when() && task.conditions[copy.add_when()];
  if (copy.only_adds() && !adds)
    return;
  at::Tensor output = task.getOutput(0);
  if (task.inputs.empty()) {
    if (!adds)
      output.zero_();
    return;
  }
  at::Tensor input = task.getInput(0).expand(output.sizes());
  bool scales = copy.has_scale() && copy.scale() != 1;
  if (adds)
    output.add_(input, scales ? at::Scalar(copy.scale()) : at::Scalar(1));
  else if (scales)
    at::mul_out(output, input, at::native::wrapped_scalar_tensor(copy.scale()));
  else
    output.copy_(input);
}

void Matmul::compute() {
  bool batched = output.dim() == 3;
  at::ScalarType type = output.scalar_type();
  if (lhs.scalar_type() != type && output.is_cpu()) {
    // Only CUDA has the kernel.
    at::Tensor product = lhs.matmul(rhs);
    addend.defined() ? at::add_out(output, addend, product)
                     : output.copy_(product);
  } else if (lhs.scalar_type() != type) {
    addend.defined() ? at::addmm_out(output, addend, lhs, rhs, type)
                     : at::mm_out(output, lhs, rhs, type);
  } else if (!addend.defined())
    batched ? at::bmm_out(output, lhs, rhs) : at::mm_out(output, lhs, rhs);
  else if (addend.is_same(output))
    batched ? output.baddbmm_(lhs, rhs) : output.addmm_(lhs, rhs);
  else
    batched ? at::baddbmm_out(output, addend, lhs, rhs)
            : at::addmm_out(output, addend, lhs, rhs);
}

Matmul readMatmul(const TensorTask &task) {
  at::Tensor lhs = task.getInput(0);
  at::Tensor rhs = task.getInput(1);
  at::Tensor output = task.getOutput(0);
  // The out= forms would resize an output that does not fit.
  int64_t rank = output.dim();
  if (rank < 2 || rank > 3 || lhs.dim() != rank || rhs.dim() != rank ||
      lhs.size(0) != output.size(0) || lhs.size(-2) != output.size(-2) ||
      rhs.size(-1) != output.size(-1))
    fail("cannot multiply ", lhs.sizes(), " by ", rhs.sizes(), " into ",
         output.sizes());

  const proto::Matmul &matmul = task.instruction.matmul();
  if (matmul.has_add_when() && task.conditions[matmul.add_when()])
    return {lhs, rhs, output, output};
  at::Tensor addend;
  if (task.inputs.size() == 3) {
    addend = task.getInput(2);
    if (task.inputs[2].data == task.outputs[0].data &&
        addend.sizes() == output.sizes() &&
        addend.strides() == output.strides())
      addend = output;
    // cuBLAS adds a vector as it writes the product, but first copies a matrix.
    else if (rank == 2 && addend.sizes() == output.sizes() &&
             addend.scalar_type() == lhs.scalar_type() &&
             addend.stride(0) == 0 && addend.size(0) > 0)
      addend = addend[0];
  }
  return {lhs, rhs, addend, output};
}

void runScaledMatmul(const TensorTask &task, MatmulType getMatmulType) {
  const proto::Matmul::Scales &scales = task.instruction.matmul().scales();
  Matmul matmul = readMatmul(task);
  at::ScalarType type = getMatmulType(matmul.output.scalar_type());
  at::Tensor lhs = matmul.lhs.to(type), rhs = matmul.rhs.to(type);
  at::Tensor addend = matmul.addend.to(type), sum = matmul.output.to(type);
  if (sum.dim() == 3)
    at::baddbmm_out(sum, addend, lhs, rhs, scales.addend(), scales.product());
  else
    at::addmm_out(sum, addend, lhs, rhs, scales.addend(), scales.product());
  matmul.output.copy_(sum);
}

/// The indices as a flat list, checked against the rows of `table`.
static at::Tensor readIndices(const TensorTask &task, const at::Tensor &table,
                              const at::Tensor &rows) {
  at::Tensor indices = task.getInput(1).to(at::kLong).contiguous().view(-1);
  if (table.dim() != 2 || rows.numel() != indices.numel() * table.size(1))
    fail(indices.numel(), " rows of the table ", table.sizes(),
         " do not make a tensor of shape ", rows.sizes());
  // A device asserts this in its own kernel, so that the host need not wait.
  if (!indices.is_cpu())
    return indices;
  for (int64_t index : viewIntegers(indices))
    if (index < 0 || index >= table.size(0))
      fail("index ", index, " is out of range for an embedding of ",
           table.size(0), " rows");
  return indices;
}

void runEmbedding(const TensorTask &task) {
  at::Tensor table = task.getInput(0);
  at::Tensor output = task.getOutput(0);
  at::Tensor indices = readIndices(task, table, output);
  if (output.is_contiguous()) {
    at::Tensor rows = output.view({indices.numel(), table.size(1)});
    at::index_select_out(rows, table, 0, indices);
  } else {
    output.copy_(table.index_select(0, indices).view(output.sizes()));
  }
}

void runEmbeddingGrad(const TensorTask &task) {
  at::Tensor grad = task.getInput(0);
  at::Tensor table = task.getOutput(0);
  at::Tensor indices = readIndices(task, table, grad);
  at::Tensor rows = grad.reshape({indices.numel(), table.size(1)});
  const proto::EmbeddingGrad &action = task.instruction.embedding_grad();
  // A GPU's atomic additions would round to 16 bits after each term.
  if (!table.is_cpu() && table.element_size() == 2) {
    table.add_(at::embedding_dense_backward(
        rows, indices, table.size(0),
        action.has_padding() ? action.padding() : -1,
        /*scale_grad_by_freq=*/false));
    return;
  }
  // Putting one row back is cheaper than sifting all the gradients.
  at::Tensor padding;
  if (action.has_padding() && action.padding() >= 0)
    padding = table[action.padding()].clone();
  table.index_add_(0, indices, rows);
  if (padding.defined())
    table[action.padding()].copy_(padding);
}

} // namespace dsx

// What the expansions of the optimizers' ops share.

#pragma once

#include "dialect/Builder.h"

namespace dsx {

/// A value with operators, so that formulas read as formulas.
struct Term {
  Builder *builder;
  mlir::Value value;

  template <typename Op>
  Term map() const {
    return {builder, builder->map<Op>(value)};
  }
  template <typename Op>
  Term map(Term rhs) const {
    return {builder, builder->map<Op>(value, rhs.value)};
  }
  Term to(mlir::Type element) const {
    return {builder, builder->cast(value, element)};
  }
  Term like(Term other) const { return to(elementOf(other.value)); }
  Term number(double constant) const {
    return {builder, builder->scalar(constant, value)};
  }
  Term operator+(Term rhs) const { return map<AddOp>(rhs); }
  Term operator-(Term rhs) const { return map<SubOp>(rhs); }
  Term operator*(Term rhs) const { return map<MulOp>(rhs); }
  Term operator/(Term rhs) const { return map<DivOp>(rhs); }
  Term complement() const { return number(1) - *this; }

  /// One step of a running mean, which keeps the part `beta` of itself.
  Term blend(Term next, Term beta) const {
    Term kept = *this * beta.like(*this);
    return kept + next * beta.complement().like(*this);
  }
  Term clamp(Term least, Term most) const {
    return map<MaxOp>(least.like(*this)).map<MinOp>(most.like(*this));
  }
  Term ifPositive(Term then, Term otherwise) const {
    return {builder, builder->map<SelectOp>(number(0).map<LtOp>(*this).value,
                                            then.value, otherwise.value)};
  }
};

/// 16-bit tensors are updated in f32.
mlir::Type computeType(mlir::Value tensor);

/// Reduces a rank's piece, and then over the axes of `layouts`. The result has
/// one element in one dimension.
mlir::Value reduceOverRanks(Builder &builder, llvm::StringRef kind,
                            mlir::Value piece,
                            llvm::ArrayRef<AxisLayout> layouts);

/// The operands of an optimizer's op, in the type that it computes in. Settings
/// stay f64 until they meet a tensor: 1 - beta2 has few digits in f32.
class Update {
public:
  Update(Builder &builder, mlir::Operation *op);

  Term weight() const { return operand(2); }
  Term grad() const { return operand(3) * operand(1); }
  Term state(unsigned index) const { return operand(4 + index); }

  /// The "sum" or "max" over the whole parameter, of which this rank may have
  /// only a piece. It has one element in one dimension.
  Term reduceAll(llvm::StringRef kind, Term term) const;
  Term sumSquares(Term term) const;

  llvm::SmallVector<mlir::Value> finish(llvm::ArrayRef<Term> results) const;

  mlir::Type element;
  llvm::SmallVector<Term> settings;

private:
  Term operand(unsigned index) const {
    return Term{&builder, op->getOperand(index)}.to(element);
  }

  Builder &builder;
  mlir::Operation *op;
};

llvm::SmallVector<mlir::Value> expand(Builder &builder, EncodeStateOp op);
llvm::SmallVector<mlir::Value> expand(Builder &builder, DecodeStateOp op);

// The ops of the algorithms that do not average gradients.

llvm::SmallVector<mlir::Value> expand(Builder &builder, FrozenStepOp op);
llvm::SmallVector<mlir::Value> expand(Builder &builder, AverageOp op);

} // namespace dsx

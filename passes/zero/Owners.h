// Which rank iterates on each matrix of an update, and where its pieces lie.
// Every rank works this out alike.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// What one rank has of a matrix: a stretch of one of the flattened blocks that
/// the splits of its rows and columns cut it into.
struct Portion {
  int64_t rank;
  /// Counts the places along those splits, the last one fastest.
  int64_t block;
  int64_t start, length;
  /// Where the stretch starts in the rank's piece of the parameter.
  int64_t offset;
};

struct Matrix {
  /// The rank that sends the owner the elements of `portion`. Of those that
  /// have a copy, it is the nearest.
  int64_t findSource(const Portion &portion) const;
  const Portion *findPortion(int64_t rank) const;

  MuonOp op;
  /// In the order of their ranks.
  std::vector<Portion> portions;
  /// Matrices of one kind can be iterated on as a batch.
  int64_t kind = 0;
  int64_t owner = 0, round = 0;
};

/// The splits of the op's rows and columns, as those of one matrix.
llvm::SmallVector<SplitAttr> listBlockSplits(MuonOp op);

/// Those of `ops` on the ranks of `mesh`, by their round and then their kind.
std::vector<Matrix> assignOwners(llvm::ArrayRef<MuonOp> ops, MeshAttr mesh);

} // namespace dsx

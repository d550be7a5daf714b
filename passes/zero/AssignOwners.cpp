// Writes one rank's part of Muon's step, with the formulas of torch.optim.Muon.
// The ops go to the end of the function, in the order that they are to run.

#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/Order.h"
#include "passes/lower/Update.h"
#include "passes/sharding/Pieces.h"
#include "passes/zero/Owners.h"

#include <map>
#include <set>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_ASSIGNOWNERS
#include "passes/Passes.h.inc"

namespace {

/// Flat tensors end to end. Neighbouring slices of one tensor stay one slice.
Value joinFlat(Builder &builder, ArrayRef<Value> parts) {
  SmallVector<std::pair<Value, Stretch>> runs;
  for (Value part : parts) {
    auto slice = part.getDefiningOp<SliceOp>();
    Value source = slice ? slice.getInput() : part;
    Size start = slice ? slice.getStart().getValue() : 0;
    Size length = shapeOf(part)[0];
    if (!runs.empty() && runs.back().first == source &&
        runs.back().second.start + runs.back().second.length == start)
      runs.back().second.length = runs.back().second.length + length;
    else
      runs.push_back({source, {start, length}});
  }
  if (runs.empty())
    return builder.constant(0, deriveType(builder.getBF16Type(), {0}, {}));
  auto joined = llvm::map_to_vector(runs, [&](const auto &run) {
    return builder.slice(run.first, 0, run.second.start, run.second.length);
  });
  return joined.size() == 1 ? joined.front() : builder.concat(joined, 0);
}

/// One all-to-all. Both ends of a message list its parts in the same order.
class Exchange {
public:
  /// A part is known by its matrix, and by the rank at its other end.
  using Key = std::pair<int64_t, const Matrix *>;

  Exchange(Builder &builder, int64_t rank) : builder(builder), rank(rank) {}

  void send(Key key, Value part) {
    (key.first == rank ? arrived : sent)[key] = part;
  }
  void expect(Key key, int64_t length) {
    if (key.first != rank)
      expected[key] = length;
  }

  void start(MeshAttr mesh, StringRef label) {
    StringAttr axis = mesh.getWorldAxis();
    int64_t ranks = mesh.getAxisSize(axis), total = 0;
    std::vector<int64_t> out(ranks), in(ranks);
    for (auto [key, part] : sent)
      out[key.first] += shapeOf(part)[0].getConstant().value_or(0);
    for (auto [key, length] : expected) {
      in[key.first] += length;
      total += length;
    }
    Value rows =
        joinFlat(builder, llvm::to_vector(llvm::make_second_range(sent)));
    rows = builder.reshape(rows, {shapeOf(rows)[0], 1});
    auto list = [&](ArrayRef<int64_t> counts) -> Value {
      return LiteralOp::create(builder,
                               deriveType(builder.getI64Type(), {ranks, 1}, {}),
                               builder.getDenseI64ArrayAttr(counts));
    };
    Value outgoing = list(out), incoming = list(in);
    started =
        AllToAllOp::create(builder,
                           TokenType::get(builder.getContext(),
                                          typeOf(rows).withShape({total, 1})),
                           rows, axis);
    started.getCountsMutable().assign({outgoing, incoming, incoming});
    started.setLabel(label);
  }

  void wait() {
    if (!started)
      return;
    TensorType type = started.getType().getPayload();
    Value all = builder.reshape(WaitOp::create(builder, type, started),
                                {type.getShape()[0]});
    for (int64_t at = 0; auto [key, length] : expected)
      arrived[key] =
          builder.slice(all, 0, std::exchange(at, at + length), length);
  }

  Value get(Key key) const { return arrived.at(key); }

private:
  Builder &builder;
  int64_t rank;
  std::map<Key, Value> sent, arrived;
  std::map<Key, int64_t> expected;
  AllToAllOp started;
};

/// The blocks of a matrix under `splits`, in the order of Portion::block.
SmallVector<Value> cutBlocks(Builder &builder, Value matrix,
                             ArrayRef<SplitAttr> splits) {
  if (splits.empty())
    return {builder.reshape(matrix, {product(shapeOf(matrix))})};
  SmallVector<Value> blocks;
  for (int64_t place = 0; place < splits.front().getRanks(); ++place)
    blocks.append(cutBlocks(builder,
                            cutPiece(builder, matrix, splits.front(), place),
                            splits.drop_front()));
  return blocks;
}

/// Undoes that.
Value joinBlocks(Builder &builder, ArrayRef<Value> blocks, ArrayRef<Size> shape,
                 ArrayRef<SplitAttr> splits) {
  if (splits.empty())
    return builder.reshape(blocks.front(), shape);
  SplitAttr split = splits.front();
  size_t each = blocks.size() / split.getRanks();
  SmallVector<Value> pieces;
  for (int64_t place = 0; place < split.getRanks(); ++place)
    pieces.push_back(joinBlocks(builder, blocks.slice(place * each, each),
                                split.getPiece(shape, place),
                                splits.drop_front()));
  return joinPieces(builder, pieces, split);
}

/// The Newton-Schulz iteration, on a matrix or a batch of them.
Value orthogonalize(Builder &builder, MuonOp op, Value matrices) {
  int64_t rank = typeOf(matrices).getRank();
  Term x{&builder, matrices}, wide = x.to(builder.getF32Type());
  Term norm{&builder,
            builder.reduce("sum", (wide * wide).value, {rank - 2, rank - 1})};
  Term least = Update(builder, op).settings[3];
  x = x / norm.map<SqrtOp>().like(x).map<MaxOp>(least.like(x));

  auto turned = llvm::to_vector(llvm::seq(rank));
  std::swap(turned[rank - 2], turned[rank - 1]);
  ArrayRef<int64_t> sides = op.getShape().take_back(2);
  Shape square(shapeOf(matrices));
  square[rank - 2] = square[rank - 1] = std::min(sides[0], sides[1]);
  // The Gram matrix is symmetric, so a tall matrix need not be transposed.
  auto order = [&](Value lhs, Value rhs) {
    return sides[0] > sides[1] ? std::pair(rhs, lhs) : std::pair(lhs, rhs);
  };
  auto multiplyAdd = [&](std::pair<Value, Value> factors, double alpha,
                         Value addend, double beta) -> Value {
    return ScaledMatmulOp::create(builder, addend.getType(), factors.first,
                                  factors.second, addend, APFloat(alpha),
                                  APFloat(beta));
  };
  ArrayRef<double> coefficients = op.getCoefficients();
  Value now = x.value;
  for (uint64_t step = 0; step < op.getSteps(); ++step) {
    auto [lhs, rhs] = order(now, builder.transpose(now, turned));
    Value gram = MatmulOp::create(builder, typeOf(now).withShape(square), lhs,
                                  rhs, Value());
    gram = multiplyAdd({gram, gram}, coefficients[2], gram, coefficients[1]);
    now = multiplyAdd(order(gram, now), 1, now, coefficients[0]);
  }
  return now;
}

class Step {
public:
  Step(FuncOp function, ArrayRef<MuonOp> ops, MeshAttr mesh, int64_t rank)
      : builder(function), mesh(mesh), rank(rank),
        matrices(assignOwners(ops, mesh)) {
    builder.setInsertionPointToEnd(function.getBody());
    for (ArrayRef<Matrix> rest = matrices; !rest.empty();) {
      ArrayRef<Matrix> own = rest.take_while(
          [&](const Matrix &each) { return each.round == rest.front().round; });
      rounds.push_back({own, {builder, rank}, {builder, rank}});
      rest = rest.drop_front(own.size());
    }
    for (const Matrix &matrix : matrices)
      if (const Portion *portion = matrix.findPortion(rank))
        parameters[matrix.op].missing += portion->length;
  }

  /// Fails unless the op's tensors are as long as its attributes say.
  LogicalResult check(MuonOp op) {
    int64_t length = parameters[op].missing;
    auto covers = [&](const Matrix &matrix) {
      std::set<std::tuple<int64_t, int64_t, int64_t>> distinct;
      for (const Portion &portion : matrix.portions)
        distinct.emplace(portion.block, portion.start, portion.length);
      int64_t left = op.getShape().end()[-2] * op.getShape().back();
      for (const auto &stretch : distinct)
        left -= std::get<2>(stretch);
      return left == 0;
    };
    for (const Matrix &matrix : matrices)
      if (matrix.op == op && matrix.owner == rank && !covers(matrix))
        return op.emitOpError("has elements that no rank holds");
    if (shapeOf(op.getWeight())[0] != length)
      return op.emitOpError()
             << "has " << length << " elements on rank " << rank << ", not "
             << describe(op.getWeight().getType());
    if (length == 0)
      op->replaceAllUsesWith(ValueRange{op.getWeight(), op.getMomentum()});
    return success();
  }

  void run() {
    collect(rounds.front());
    for (size_t index = 0; index < rounds.size(); ++index) {
      if (index + 1 < rounds.size())
        collect(rounds[index + 1]);
      iterate(rounds[index]);
      if (index > 0)
        apply(rounds[index - 1]);
    }
    apply(rounds.back());
  }

private:
  struct Round {
    ArrayRef<Matrix> matrices;
    Exchange there, back;
  };

  /// The rank's piece of one.
  struct Parameter {
    Value direction;
    /// The parts of its update by their offset, and the elements yet to come.
    std::map<int64_t, Value> update;
    int64_t missing = 0;
  };

  /// Takes along what stores the result, so that both share a kernel.
  static void replace(MuonOp op, unsigned index, Term term) {
    Value old = op.getResult(index);
    Value fresh =
        term.builder->reinterpret(term.to(elementOf(old)).value, typeOf(old));
    llvm::SetVector<Operation *> users(llvm::from_range, old.getUsers());
    for (size_t next = 0; next < users.size(); ++next)
      users.insert_range(users[next]->getUsers());
    SmallVector<Operation *> ordered = users.takeVector();
    sortByPlace(ordered);
    for (Operation *user : ordered)
      user->moveBefore(op->getBlock(), op->getBlock()->end());
    old.replaceAllUsesWith(fresh);
  }

  /// The first call updates the momentum.
  Value getDirection(MuonOp op) {
    Value &direction = parameters[op].direction;
    if (direction)
      return direction;
    Update update(builder, op);
    Term beta = update.settings[1], grad = update.grad();
    Term momentum = update.state(0).blend(grad, beta);
    Term ahead =
        op.getNesterov() ? grad.blend(momentum, beta.complement()) : momentum;
    direction = ahead.to(builder.getBF16Type()).value;
    replace(op, 1, momentum);
    return direction =
               builder.reinterpret(direction, typeOf(direction).withLayout({}));
  }

  void start(Exchange &exchange, const Round &round, StringRef label) {
    bool travels = llvm::any_of(round.matrices, [](const Matrix &matrix) {
      return matrix.portions.size() != 1 || !matrix.findPortion(matrix.owner);
    });
    if (travels)
      exchange.start(mesh, label);
  }

  static SmallVector<const Portion *> listSources(const Matrix &matrix) {
    std::map<std::pair<int64_t, int64_t>, const Portion *> sources;
    for (const Portion &portion : matrix.portions)
      if (const Portion *&source = sources[{portion.block, portion.start}];
          !source)
        source = matrix.findPortion(matrix.findSource(portion));
    return llvm::to_vector(llvm::make_second_range(sources));
  }

  void collect(Round &round) {
    for (const Matrix &matrix : round.matrices) {
      if (const Portion *own = matrix.findPortion(rank)) {
        Value direction = getDirection(matrix.op);
        if (matrix.findSource(*own) == rank)
          round.there.send(
              {matrix.owner, &matrix},
              builder.slice(direction, 0, own->offset, own->length));
      }
      if (matrix.owner == rank)
        for (const Portion *source : listSources(matrix))
          round.there.expect({source->rank, &matrix}, source->length);
    }
    start(round.there, round, "pieces of matrices");
  }

  Value assemble(const Round &round, const Matrix &matrix) {
    MuonOp op = matrix.op;
    SmallVector<SplitAttr> splits = listBlockSplits(op);
    size_t count = 1;
    for (SplitAttr split : splits)
      count *= split.getRanks();
    std::vector<SmallVector<Value>> parts(count);
    for (const Portion *source : listSources(matrix))
      parts[source->block].push_back(round.there.get({source->rank, &matrix}));
    auto blocks = llvm::map_to_vector(
        parts, [&](ArrayRef<Value> each) { return joinFlat(builder, each); });
    return joinBlocks(builder, blocks,
                      {op.getShape().end()[-2], op.getShape().back()}, splits);
  }

  void iterateBatch(Round &round, ArrayRef<const Matrix *> batch) {
    MuonOp op = batch.front()->op;
    Size rows = op.getShape().end()[-2], columns = op.getShape().back();
    auto wholes = llvm::map_to_vector(
        batch, [&](const Matrix *matrix) { return assemble(round, *matrix); });
    Value all = wholes.front();
    if (batch.size() > 1)
      all = builder.reshape(builder.concat(wholes, 0),
                            {std::ssize(batch), rows, columns});
    all = builder.reshape(orthogonalize(builder, op, all),
                          {rows * std::ssize(batch), columns});
    for (Size first = 0; const Matrix *matrix : batch) {
      SmallVector<Value> blocks = cutBlocks(
          builder,
          builder.slice(all, 0, std::exchange(first, first + rows), rows),
          listBlockSplits(matrix->op));
      for (const Portion &to : matrix->portions)
        round.back.send({to.rank, matrix}, builder.slice(blocks[to.block], 0,
                                                         to.start, to.length));
    }
  }

  void iterate(Round &round) {
    round.there.wait();
    std::map<int64_t, SmallVector<const Matrix *>> batches;
    for (const Matrix &matrix : round.matrices) {
      if (matrix.owner == rank)
        // Which matrices share a batch depends on the layout.
        batches[isReproducible(matrix.op) ? std::ssize(batches) : matrix.kind]
            .push_back(&matrix);
      if (const Portion *own = matrix.findPortion(rank))
        round.back.expect({matrix.owner, &matrix}, own->length);
    }
    for (const auto &[kind, batch] : batches)
      iterateBatch(round, batch);
    start(round.back, round, "updates of matrices");
  }

  void apply(Round &round) {
    round.back.wait();
    for (const Matrix &matrix : round.matrices) {
      const Portion *own = matrix.findPortion(rank);
      if (!own)
        continue;
      MuonOp op = matrix.op;
      Parameter &parameter = parameters[op];
      parameter.update[own->offset] = round.back.get({matrix.owner, &matrix});
      parameter.missing -= own->length;
      if (parameter.missing > 0)
        continue;
      Value whole = joinFlat(
          builder, llvm::to_vector(llvm::make_second_range(parameter.update)));
      whole = builder.reinterpret(
          whole, op.getWeight().getType().withElementType(elementOf(whole)));
      Update update(builder, op);
      Term rate = update.settings[0], decay = update.settings[2];
      Term length = rate * rate.number(op.getFactor().convertToDouble());
      Term kept = (rate * decay).complement().to(update.element);
      length = length.to(update.element);
      Term weight = update.weight() * kept;
      replace(op, 0, weight - length * Term{&builder, whole}.like(weight));
    }
  }

  Builder builder;
  MeshAttr mesh;
  int64_t rank;
  std::vector<Matrix> matrices;
  std::vector<Round> rounds;
  std::map<Operation *, Parameter> parameters;
};

/// Ops are written at the end of the function, so only stores may follow one.
bool isOnlyStored(Operation *op) {
  return llvm::all_of(op->getUsers(), [](Operation *user) {
    return isa<AssignOp, OutputOp>(user) ||
           (isa<SelectOp, CastOp>(user) && isOnlyStored(user));
  });
}

struct AssignOwnersPass : impl::AssignOwnersBase<AssignOwnersPass> {
  using Base::Base;

  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>())
      for (bool local : {false, true})
        if (failed(expand(function, local)))
          return signalPassFailure();
  }

  LogicalResult expand(FuncOp function, bool local) {
    auto ops =
        llvm::filter_to_vector(function.getOps<MuonOp>(), [&](MuonOp op) {
          return op.getLocal() == local;
        });
    if (ops.empty())
      return success();
    MeshAttr mesh =
        local ? MeshAttr::get(&getContext(), {}) : getMesh(function);
    StringAttr world = mesh.getWorldAxis();
    if (world && (rank < 0 || rank >= mesh.getAxisSize(world)))
      return function.emitOpError() << "has no rank " << rank << " in " << mesh;
    Step step(function, ops, mesh, world ? rank.getValue() : 0);
    for (MuonOp op : ops) {
      if (!isOnlyStored(op))
        return op.emitOpError("has results that are not just stored");
      if (failed(step.check(op)))
        return failure();
    }
    step.run();
    for (MuonOp op : ops)
      op.erase();
    eraseDeadOps(function);
    return success();
  }
};

} // namespace
} // namespace dsx

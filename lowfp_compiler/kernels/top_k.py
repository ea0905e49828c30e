"""Top-k along a row.

for each row of the task:
    keys = the row, as integers in the same order
    for each of the k places:
        for each strip: each lane keeps the best key that comes after the last one taken, and its column
        take the best of the lanes

For more than MOST_SEARCHES places, it merge-sorts the columns by their keys instead.
"""

from lowfp_compiler.codegen.code import Pointer, Val, Variable
from lowfp_compiler.dialects import nn
from lowfp_compiler.formats.wide import I64, Wide, signed
from lowfp_compiler.kernels.loops import WIDTH, Scratch, UnitLoops, strips
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

MOST_SEARCHES = 256


class TopKLoops(UnitLoops):
    def __init__(self, root: nn.TopKOp) -> None:
        element = root.source.element
        assert isinstance(element, Wide)
        self.root, self.scratch, self.key = root, Scratch(), signed(element.bits)
        *self.outer, self.columns = root.source.shape
        self.keys = self.scratch.reserve(self.key, dims.round_up(self.columns, WIDTH))
        self.sorts = not dims.at_least(MOST_SEARCHES, root.spec.shape[-1])
        self.orders = self.scratch.reserve(I64, 2 * self.columns if self.sorts else 0)
        self.summary = f"{root.spec.shape[-1]} of {self.columns}"
        self.divide(dims.product(self.outer), root.work)

    def emit(self, emitter: ValueEmitter, task: Dim, scratch: Pointer, output: Val) -> None:
        code, keys, count = emitter.code, self.keys.within(scratch), self.root.spec.shape[-1]
        with code.loop(*self.units_of(code, task)) as row:
            for column, strip in strips(code, 0, self.columns):
                index = (*dims.split_index(row, self.outer), column + code.lane(WIDTH))
                keys.at(column).store(self._ordered(emitter.read(self.root.operands[0], index, strip)).splat(WIDTH))
            result, is_few = Pointer(output, I64).at(row * count), code.dim(count) <= MOST_SEARCHES
            with code.when(is_few):
                last_key, last_column = Variable(code.constant(self.key.largest, self.key)), Variable(code.dim(-1))
                with code.loop(0, count) as place, emitter.unless_stopped():
                    self._take_next(keys, last_key, last_column)
                    result.at(place).store(last_column.get())
            if self.sorts:
                with code.otherwise():
                    order = self._sorted(keys, self.orders.within(scratch))
                    with code.loop(0, count) as place:
                        result.at(place).store(order.at(place).load())

    def _sorted(self, keys: Pointer, orders: Pointer) -> Pointer:
        """Each round merges pairs of runs from one half of `orders` into the other."""
        code = keys.address.code
        with code.loop(0, self.columns) as column:
            orders.at(column).store(code.dim(column))
        length, half = Variable(code.dim(1)), Variable(code.dim(0))
        with code.repeat_while(lambda: length.get() < code.dim(self.columns)):
            run, other = code.name(length.get()), code.dim(self.columns) - half.get()
            with code.loop(0, dims.ceil_div(self.columns, 2 * run)) as pair:
                bounds = (code.materialize(dims.minimum((2 * pair + n) * run, self.columns)) for n in range(3))
                self._merge(keys, orders.at(half.get()), orders.at(other), *bounds)
            length.set(2 * length.get())
            half.set(other)
        return orders.at(half.get())

    def _merge(self, keys: Pointer, source: Pointer, into: Pointer, start: Dim, middle: Dim, stop: Dim) -> None:
        code = keys.address.code
        left, right = Variable(code.dim(start)), Variable(code.dim(middle))
        with code.loop(start, stop) as place:
            first, second = (source.at(side.get().minimum(code.dim(stop - 1))).load() for side in (left, right))
            is_left = (right.get() >= code.dim(stop)) | (keys.at(first).load() >= keys.at(second).load())
            is_left &= left.get() < code.dim(middle)
            into.at(place).store(is_left.select(first, second))
            left.set(left.get() + is_left.cast(I64))
            right.set(right.get() + (~is_left).cast(I64))

    def _ordered(self, x: Val) -> Val:
        if not x.element.is_float:
            return x if x.element is self.key else x.bitcast(self.key) ^ self.key.lowest
        magnitude = abs(x).bitcast(self.key)
        return x.is_nan().select(self.key.largest, (x < 0).select(-magnitude, magnitude))

    def _take_next(self, keys: Pointer, last_key: Variable, last_column: Variable) -> None:
        code, none = keys.address.code, I64.largest
        best = Variable(code.constant(self.key.lowest, self.key, WIDTH))
        where = Variable(code.constant(none, I64, WIDTH))
        for start, strip in strips(code, 0, self.columns):
            key, column = keys.at(start).load(WIDTH), code.dim(start + code.lane(WIDTH))
            is_left = (key < last_key.get()) | (key.eq(last_key.get()) & (column > last_column.get()))
            is_better = strip.only(is_left & ((key > best.get()) | where.get().eq(none)))
            best.set(is_better.select(key, best.get()))
            where.set(is_better.select(column, where.get()))
        last_key.set(best.get().fold(Val.maximum))
        last_column.set(best.get().eq(last_key.get()).select(where.get(), none).fold(Val.minimum))

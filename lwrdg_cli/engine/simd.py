"""SIMD vectors for compiled code: sixteen lanes with AVX-512, otherwise eight.

numba auto-vectorises only the simplest loops, so the hot loops use this type, with the usual operators. A
scalar on the right of an operator is broadcast. LLVM maps a vector to the CPU's registers, and reductions
have a fixed order, so results are identical on all CPUs.

Each operation is defined by a function that emits its LLVM IR. Callers omit the `emitter` argument.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lwrdg_cli.engine.arrays import Ints32
from lwrdg_cli.engine.jit import jit_inline, jit_internal

_, _, _features = cpu_target.target_context.codegen().magic_tuple()
HAS_AVX512, HAS_AVX2 = (feature in _features.split(",") for feature in ("+avx512f", "+avx2"))
MAX_VECTOR_WIDTH = 16
VECTOR_WIDTH = MAX_VECTOR_WIDTH if HAS_AVX512 else 8  # wider vectors would spill registers
_ELEMENT_TYPES = {
    types.boolean: ir.IntType(1),
    types.int32: ir.IntType(32),
    types.float32: ir.FloatType(),
    types.float64: ir.DoubleType(),
}


class SimdType(types.Type):
    """The numba type of a vector of `count` elements."""

    def __init__(self, element: Any, count: int = VECTOR_WIDTH) -> None:
        self.element = element
        self.ir_type = ir.VectorType(_ELEMENT_TYPES[element], count)
        super().__init__(f"Vector({element}, {count})")


@register_model(SimdType)
class _SimdModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: SimdType) -> None:
        super().__init__(manager, vector, vector.ir_type)


INT_VECTOR = SimdType(types.int32)
FLOAT_VECTOR = SimdType(types.float32)
MASK_VECTOR = SimdType(types.boolean)


def define_operation(get_result_type: Callable[..., types.Type]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(emitter, *values)` a numba intrinsic; `get_result_type` maps argument types to its type."""

    def register_emitter(emit: Callable[..., Any]) -> Any:
        def infer_type(context: Any, *argument_types: types.Type) -> Any:
            def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Any:
                return emit(
                    IREmitter(context, builder, argument_types), *cgutils.unpack_tuple(builder, packed[0])
                )

            return get_result_type(*argument_types)(
                types.StarArgTuple.from_types(argument_types)
            ), generate_code

        return intrinsic(infer_type)

    return register_emitter


class IREmitter:
    """Emits the LLVM instructions of one operation."""

    def __init__(self, context: Any, builder: ir.IRBuilder, argument_types: tuple[Any, ...]) -> None:
        self.context, self.builder, self.argument_types = context, builder, argument_types

    def call_intrinsic(self, name: str, result_type: ir.Type, *values: ir.Value) -> ir.Value:
        """Call the LLVM intrinsic `name`."""
        signature = ir.FunctionType(result_type, [value.type for value in values])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), values)

    def broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        """Copy `scalar` to every lane."""
        empty = ir.VectorType(scalar.type, VECTOR_WIDTH)(None)
        return self.builder.shuffle_vector(
            self.builder.insert_element(empty, scalar, cgutils.int32_t(0)), empty, INT_VECTOR.ir_type(None)
        )

    def as_vector(self, value: ir.Value, value_type: types.Type, vector_type: SimdType) -> ir.Value:
        """Broadcast `value` to `vector_type`, unless it is already a vector."""
        if isinstance(value_type, SimdType):
            return value
        return self.broadcast_scalar(self.context.cast(self.builder, value, value_type, vector_type.element))

    def shuffle_lanes(
        self, vector: ir.Value, indices: Sequence[int], second: ir.Value | None = None
    ) -> ir.Value:
        """Select lanes by index from the concatenation of `vector` and `second`."""
        selector = ir.VectorType(cgutils.int32_t, len(indices))(list(indices))
        return self.builder.shuffle_vector(vector, vector if second is None else second, selector)

    def emit_min(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Emit the lane-wise minimum."""
        return self.builder.select(self._is_less(left, right), left, right)

    def emit_max(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Emit the lane-wise maximum."""
        return self.builder.select(self._is_less(right, left), left, right)

    def _is_less(self, left: ir.Value, right: ir.Value) -> ir.Value:
        is_integer = isinstance(left.type.element, ir.IntType)
        return (self.builder.icmp_signed if is_integer else self.builder.fcmp_ordered)("<", left, right)

    def pack_mask(self, mask: ir.Value) -> ir.Value:
        """Convert `mask` to an integer with one bit per lane."""
        return self.builder.zext(self.builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))

    def count_true(self, mask: ir.Value) -> ir.Value:
        """Count the set lanes of `mask`."""
        return self.builder.ctpop(self.pack_mask(mask))

    def get_type_suffix(self, vector: ir.Value) -> str:
        """Return the type's suffix in the names of LLVM intrinsics, such as `v8f32`."""
        return f"v{vector.type.count}{vector.type.element.intrinsic_name}"

    def get_data_pointer(self, array: ir.Value, argument: int = 0) -> ir.Value:
        """Return the data pointer of `array`, which is the operation's argument at index `argument`."""
        return self.context.make_array(self.argument_types[argument])(self.context, self.builder, array).data

    def get_address(self, array: ir.Value, index: ir.Value, pointee_type: ir.Type) -> ir.Value:
        """Return the address of array[index] as a pointer to `pointee_type`."""
        return self.builder.bitcast(
            self.builder.gep(self.get_data_pointer(array), [index]), pointee_type.as_pointer()
        )

    def load_vector(self, array: ir.Value, index: ir.Value) -> ir.Value:
        """Load a vector from array[index], unaligned."""
        return self.builder.load(
            self.get_address(array, index, SimdType(self.argument_types[0].dtype).ir_type), align=4
        )

    def store_vector(self, array: ir.Value, index: ir.Value, vector: ir.Value) -> None:
        """Store `vector` at array[index], unaligned."""
        self.builder.store(vector, self.get_address(array, index, vector.type), align=4)


def _define_operator(function: Any, on_ints: str, on_floats: str = "", comparison: str = "") -> None:
    @type_callable(function)
    def infer_type(context: Any) -> Any:
        return lambda left, right: (
            (MASK_VECTOR if comparison else left) if isinstance(left, SimdType) else None
        )

    @lower_builtin(function, SimdType, SimdType)
    @lower_builtin(function, SimdType, types.Number)
    def lower_operator(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        (vector_type, right_type), (left, right) = signature.args, values
        right = IREmitter(context, builder, signature.args).as_vector(right, right_type, vector_type)
        instruction = getattr(builder, on_floats if isinstance(vector_type.element, types.Float) else on_ints)
        return instruction(comparison, left, right) if comparison else instruction(left, right)


for _function, _on_ints, _on_floats in [
    (operator.add, "add", "fadd"),
    (operator.iadd, "add", "fadd"),
    (operator.sub, "sub", "fsub"),
    (operator.isub, "sub", "fsub"),
    (operator.mul, "mul", "fmul"),
    (operator.truediv, "sdiv", "fdiv"),
    (operator.and_, "and_", ""),
    (operator.or_, "or_", ""),
    (operator.xor, "xor", ""),
]:
    _define_operator(_function, _on_ints, _on_floats)
for _function, _comparison in [
    (operator.lt, "<"),
    (operator.ne, "!="),
    (operator.le, "<="),
    (operator.gt, ">"),
    (operator.ge, ">="),
]:
    _define_operator(_function, "icmp_signed", "fcmp_ordered", _comparison)


Vector = Any  # exists in compiled code only
_ACCUMULATOR = SimdType(types.float64, MAX_VECTOR_WIDTH)
_PAIR_VECTOR = ir.VectorType(cgutils.int32_t, 2 * VECTOR_WIDTH)
# With the lanes' pairs in this order, deinterleaving them crosses no 128-bit boundary.
_PAIR_ORDER = sorted(range(VECTOR_WIDTH), key=lambda lane: lane & 2)


@define_operation(lambda array, index: SimdType(array.dtype))
def load_vector(emitter: IREmitter, array: Any, index: Any) -> Vector:
    """Load array[index : index + VECTOR_WIDTH] without a bounds check. A contiguous array counts as flat."""
    return emitter.load_vector(array, index)


@define_operation(lambda array, index, vector: types.none)
def store_vector(emitter: IREmitter, array: Any, index: Any, vector: Vector) -> Any:
    """Write `vector` to array[index : index + VECTOR_WIDTH] without a bounds check."""
    emitter.store_vector(array, index, vector)
    return emitter.context.get_dummy_value()


@define_operation(lambda array, index, mask, vector: types.int64)
def compress_store(emitter: IREmitter, array: Any, index: Any, mask: Vector, vector: Vector) -> Any:
    """Write the lanes selected by `mask` contiguously from array[index], and return the index after them.

    May overwrite up to VECTOR_WIDTH elements.
    """
    register_width = VECTOR_WIDTH * 32 // emitter.argument_types[3].element.bitwidth
    for first in range(0, VECTOR_WIDTH, register_width):
        part, part_mask = (
            emitter.shuffle_lanes(operand, range(first, first + register_width)) for operand in (vector, mask)
        )
        emitter.store_vector(array, index, _compress_register(emitter, part, part_mask))
        index = emitter.builder.add(index, emitter.count_true(part_mask))
    return index


def _compress_register(emitter: IREmitter, vector: Vector, mask: Vector) -> Vector:
    if HAS_AVX512 or not HAS_AVX2:
        # Filling the rest with zeros would abort LLVM on CPUs without AVX-512.
        name = f"llvm.experimental.vector.compress.{emitter.get_type_suffix(vector)}"
        return emitter.call_intrinsic(name, vector.type, vector, mask, vector.type(ir.Undefined))
    # AVX2 has no compress instruction: a lookup table gives each mask's permutation of the eight words.
    count = mask.type.count
    is_kept = np.arange(2**count)[:, None] >> np.arange(8) * count // 8 & 1
    permutations = bytearray(np.argsort(-is_kept, kind="stable").astype(np.uint8).tobytes())
    table = emitter.context.insert_const_bytes(
        emitter.builder.module, permutations, f"compress_permutations_{count}"
    )
    row = emitter.builder.gep(table, [emitter.builder.shl(emitter.pack_mask(mask), cgutils.intp_t(3))])
    permutation = emitter.builder.load(
        emitter.builder.bitcast(row, ir.VectorType(ir.IntType(8), 8).as_pointer()), align=1
    )
    words = (
        emitter.builder.bitcast(vector, INT_VECTOR.ir_type),
        emitter.builder.zext(permutation, INT_VECTOR.ir_type),
    )
    return emitter.builder.bitcast(
        emitter.call_intrinsic("llvm.x86.avx2.permd", INT_VECTOR.ir_type, *words), vector.type
    )


@define_operation(lambda scalar: SimdType(scalar) if isinstance(scalar, types.Float) else INT_VECTOR)
def broadcast_scalar(emitter: IREmitter, scalar: Any) -> Vector:
    """Copy `scalar` to every lane. An integer is cast to int32."""
    if not isinstance(emitter.argument_types[0], types.Float):
        scalar = emitter.context.cast(emitter.builder, scalar, emitter.argument_types[0], types.int32)
    return emitter.broadcast_scalar(scalar)


@define_operation(lambda first: INT_VECTOR)
def make_iota(emitter: IREmitter, first: Any) -> Vector:
    """Return the vector first, first + 1, first + 2, ..."""
    start = emitter.broadcast_scalar(
        emitter.context.cast(emitter.builder, first, emitter.argument_types[0], types.int32)
    )
    return emitter.builder.add(start, INT_VECTOR.ir_type(list(range(VECTOR_WIDTH))))


@define_operation(lambda mask, if_true, if_false: types.unliteral(if_true))
def select_where(emitter: IREmitter, mask: Vector, if_true: Vector, if_false: Vector) -> Vector:
    """Select without a branch, between two vectors or between two scalars of one type."""
    if isinstance(emitter.argument_types[1], SimdType):
        if_false = emitter.as_vector(if_false, emitter.argument_types[2], emitter.argument_types[1])
    selected = emitter.builder.select(mask, if_true, if_false)
    selected.set_metadata("unpredictable", emitter.builder.module.add_metadata([]))
    return selected


@define_operation(lambda doubles: INT_VECTOR)
def round_to_int(emitter: IREmitter, doubles: Vector) -> Vector:
    """Round each lane to the nearest int32."""
    return emitter.builder.fptosi(
        emitter.call_intrinsic(f"llvm.rint.{emitter.get_type_suffix(doubles)}", doubles.type, doubles),
        INT_VECTOR.ir_type,
    )


@define_operation(lambda floats: INT_VECTOR)
def truncate_to_int(emitter: IREmitter, floats: Vector) -> Vector:
    """Round each lane toward zero, to int32."""
    return emitter.builder.fptosi(floats, INT_VECTOR.ir_type)


@define_operation(lambda ints: FLOAT_VECTOR)
def to_float(emitter: IREmitter, ints: Vector) -> Vector:
    """Convert each lane from int32 to float32."""
    return emitter.builder.sitofp(ints, FLOAT_VECTOR.ir_type)


@define_operation(lambda floats: FLOAT_VECTOR)
def compute_abs(emitter: IREmitter, floats: Vector) -> Vector:
    """Return the absolute value of each lane."""
    return emitter.call_intrinsic(
        f"llvm.fabs.{emitter.get_type_suffix(floats)}", FLOAT_VECTOR.ir_type, floats
    )


@define_operation(lambda total, floats: FLOAT_VECTOR)
def add_square(emitter: IREmitter, total: Vector, floats: Vector) -> Vector:
    """Return total + floats². Its last bit depends on whether the CPU has FMA: use it only for estimates."""
    return emitter.call_intrinsic(
        f"llvm.fmuladd.{emitter.get_type_suffix(floats)}", FLOAT_VECTOR.ir_type, floats, floats, total
    )


@define_operation(lambda vector, others: vector)
def take_min(emitter: IREmitter, vector: Vector, others: Vector) -> Vector:
    """Return the lane-wise minimum; `others` where either is NaN."""
    return emitter.emit_min(vector, others)


@define_operation(lambda vector, others: vector)
def take_max(emitter: IREmitter, vector: Vector, others: Vector) -> Vector:
    """Return the lane-wise maximum; `others` where either is NaN."""
    return emitter.emit_max(vector, others)


@define_operation(lambda: _ACCUMULATOR)
def make_accumulator(emitter: IREmitter) -> Vector:
    """Return sixteen zeroed float64 sums on any CPU, since rounding depends on the grouping of the terms."""
    return _ACCUMULATOR.ir_type(None)


@define_operation(lambda sums, doubles: _ACCUMULATOR)
def accumulate_vector(emitter: IREmitter, sums: Vector, doubles: Vector) -> Vector:
    """Add `doubles` to the accumulator `sums`.

    With eight lanes, successive calls alternate between its halves. `reduce_sum` first adds one half to the
    other, so their order does not matter.
    """
    added = emitter.builder.fadd(emitter.shuffle_lanes(sums, range(VECTOR_WIDTH)), doubles)
    if VECTOR_WIDTH == MAX_VECTOR_WIDTH:
        return added
    return emitter.shuffle_lanes(
        emitter.shuffle_lanes(sums, range(VECTOR_WIDTH, MAX_VECTOR_WIDTH)), range(MAX_VECTOR_WIDTH), added
    )


def _reduce_lanes(emitter: IREmitter, vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Any:
    while (half := vector.type.count // 2) >= 1:
        vector = combine(
            emitter.shuffle_lanes(vector, range(half)), emitter.shuffle_lanes(vector, range(half, 2 * half))
        )
    return emitter.builder.extract_element(vector, cgutils.int32_t(0))


@define_operation(lambda vector: vector.element)
def reduce_sum(emitter: IREmitter, vector: Vector) -> Any:
    """Return the sum of the lanes."""
    return _reduce_lanes(
        emitter,
        vector,
        emitter.builder.add if emitter.argument_types[0] == INT_VECTOR else emitter.builder.fadd,
    )


@define_operation(lambda floats: floats.element)
def reduce_max(emitter: IREmitter, floats: Vector) -> Any:
    """Return the maximum of the lanes."""
    return _reduce_lanes(emitter, floats, emitter.emit_max)


@define_operation(lambda floats: floats.element)
def reduce_min(emitter: IREmitter, floats: Vector) -> Any:
    """Return the minimum of the lanes."""
    return _reduce_lanes(emitter, floats, emitter.emit_min)


@define_operation(lambda floats: MASK_VECTOR)
def is_nan(emitter: IREmitter, floats: Vector) -> Vector:
    """Return a mask of the lanes that are NaN."""
    return emitter.builder.fcmp_unordered("uno", floats, floats)


@define_operation(lambda mask: types.int64)
def pack_mask(emitter: IREmitter, mask: Vector) -> Any:
    """Return an integer whose bit i is set if lane i of `mask` is."""
    return emitter.pack_mask(mask)


@define_operation(lambda mask: types.int64)
def count_true(emitter: IREmitter, mask: Vector) -> Any:
    """Count the set lanes of `mask`."""
    return emitter.count_true(mask)


@define_operation(lambda bits: types.int64)
def count_trailing_zeros(emitter: IREmitter, bits: Any) -> Any:
    """Return the index of the lowest set bit. `bits` must not be 0."""
    return emitter.builder.cttz(bits, cgutils.true_bit)


@define_operation(lambda array, indices: SimdType(array.dtype))
def gather_vector(emitter: IREmitter, array: Any, indices: Vector) -> Vector:
    """Load array[indices] without a bounds check."""
    start = emitter.get_data_pointer(array)
    result = SimdType(emitter.argument_types[0].dtype).ir_type(None)
    for lane in map(cgutils.int32_t, range(VECTOR_WIDTH)):
        index = emitter.builder.zext(emitter.builder.extract_element(indices, lane), ir.IntType(64))
        element = emitter.builder.load(emitter.builder.gep(start, [index]))
        result = emitter.builder.insert_element(result, element, lane)
    return result


@define_operation(lambda array, index, firsts, seconds: types.none)
def store_pairs(emitter: IREmitter, array: Any, index: Any, firsts: Vector, seconds: Vector) -> Any:
    """Write each lane's two int32 values as one element of the int64 `array`, from array[index]."""
    interleaved = [lane + VECTOR_WIDTH * half for lane in range(VECTOR_WIDTH) for half in (0, 1)]
    emitter.store_vector(array, index, emitter.shuffle_lanes(firsts, interleaved, seconds))
    return emitter.context.get_dummy_value()


def _deinterleave_pairs(emitter: IREmitter, words: Vector) -> Any:
    halves = [
        emitter.shuffle_lanes(words, [2 * _PAIR_ORDER.index(lane) + half for lane in range(VECTOR_WIDTH)])
        for half in (0, 1)
    ]
    return cgutils.pack_array(emitter.builder, halves)


def _load_indices(emitter: IREmitter, indices: Any, first: Any) -> list[Any]:
    """Load the second argument's indices one by one, which is faster than extracting a vector's lanes."""
    builder = emitter.builder
    start = builder.gep(emitter.get_data_pointer(indices, argument=1), [first])
    return [
        builder.zext(builder.load(builder.gep(start, [first.type(lane)])), first.type) for lane in _PAIR_ORDER
    ]


@define_operation(lambda pairs, index: types.UniTuple(INT_VECTOR, 2))
def load_pairs(emitter: IREmitter, pairs: Any, index: Any) -> Any:
    """Load the int64 sums of `scatter_add_pair` from pairs[index], as two int32 vectors."""
    return _deinterleave_pairs(
        emitter, emitter.builder.load(emitter.get_address(pairs, index, _PAIR_VECTOR), align=8)
    )


@define_operation(lambda pairs, indices, first, mask: types.UniTuple(INT_VECTOR, 2))
def gather_pairs(emitter: IREmitter, pairs: Any, indices: Any, first: Any, mask: Any) -> Any:
    """Load pairs[indices[first : first + VECTOR_WIDTH] & mask] as two int32 vectors, unchecked."""
    builder = emitter.builder
    result = ir.VectorType(ir.DoubleType(), VECTOR_WIDTH)(None)  # inserting a double takes one micro-op
    for position, index in enumerate(_load_indices(emitter, indices, first)):
        pair = builder.load(emitter.get_address(pairs, builder.and_(index, mask), ir.DoubleType()))
        result = builder.insert_element(result, pair, cgutils.int32_t(position))
    return _deinterleave_pairs(emitter, builder.bitcast(result, _PAIR_VECTOR))


@define_operation(lambda pairs, offsets, first, pair: types.none)
def scatter_add_pair(emitter: IREmitter, pairs: Any, offsets: Any, first: Any, pair: Any) -> Any:
    """Add the int64 `pair` to each lane of the vector at pairs[offsets[first + lane]], unchecked."""
    builder = emitter.builder
    for position, offset in enumerate(_load_indices(emitter, offsets, first)):
        address = builder.gep(builder.gep(emitter.get_data_pointer(pairs), [offset]), [first.type(position)])
        builder.store(builder.add(builder.load(address), pair), address)
    return emitter.context.get_dummy_value()


@define_operation(lambda array, index: types.none)
def prefetch_element(emitter: IREmitter, array: Any, index: Any) -> Any:
    """Prefetch array[index] into the L2 cache. An index out of bounds is safe."""
    address = emitter.get_address(array, index, ir.IntType(8))
    emitter.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), address, *map(cgutils.int32_t, (0, 2, 1)))
    return emitter.context.get_dummy_value()


@define_operation(lambda array, first, indices: INT_VECTOR)
def permute_elements(emitter: IREmitter, array: Any, first: Any, indices: Vector) -> Vector:
    """Return array[first + indices % 32]. The result is valid only with AVX-512."""
    if not HAS_AVX512:
        return indices
    low = emitter.load_vector(array, first)
    high = emitter.load_vector(array, emitter.builder.add(first, first.type(VECTOR_WIDTH)))
    return emitter.call_intrinsic("llvm.x86.avx512.vpermi2var.d.512", INT_VECTOR.ir_type, low, indices, high)


@jit_internal
def allocate_aligned(size: int) -> Ints32:
    """Allocate int32 zeros whose vectors do not straddle cache lines, which would halve their throughput."""
    padded = np.zeros(size + VECTOR_WIDTH, np.int32)
    first = -(np.int64(padded.ctypes.data) // 4) % VECTOR_WIDTH
    return padded[first : first + size]


@jit_inline
def make_tail_mask(end: int, first: int) -> Vector:
    """Return a mask of the lanes i for which first + i < end."""
    return make_iota(first) < end


@jit_inline
def round_up_to_width(size: int) -> int:
    """Round `size` up to a multiple of VECTOR_WIDTH."""
    return (size + VECTOR_WIDTH - 1) // VECTOR_WIDTH * VECTOR_WIDTH

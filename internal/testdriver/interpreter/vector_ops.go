package interpreter

import (
	"math"
	"math/bits"
	"strings"

	"github.com/x448/float16"
)

// A table holds operations by name. Spaces in a key part names that mean the same.
type table map[string]operation

func join(tables ...table) table {
	all := table{}
	for _, t := range tables {
		for names, op := range t {
			for name := range strings.FieldsSeq(names) {
				all[name] = op
			}
		}
	}
	return all
}

// typed gives each name of a family its type's suffix.
func (t table) typed(suffix string) table {
	named := table{}
	for name, op := range join(t) {
		named[name+"_"+suffix] = op
	}
	return named
}

// vectorOps are the v_ instructions, as respell names them. A name that ends in +clamp is for that modifier.
var vectorOps = join(
	floatOps[float32]().typed("f32"), floatOps[float64]().typed("f64"),
	integerOps[uint16]().typed("u16"), integerOps[uint32]().typed("u32"), integerOps[uint64]().typed("u64"),
	integerOps[int16]().typed("i16"), integerOps[int32]().typed("i32"), integerOps[int64]().typed("i64"),
	bitOps[uint16]().typed("b16"), bitOps[uint32]().typed("b32"), bitOps[uint64]().typed("b64"),
	table{
		"add_co_u32":     flagged2(func(a, b uint32) (uint32, bool) { return addCarry(a, b, false) }),
		"sub_co_u32":     flagged2(func(a, b uint32) (uint32, bool) { return subtractBorrow(a, b, false) }),
		"subrev_co_u32":  flagged2(func(a, b uint32) (uint32, bool) { return subtractBorrow(b, a, false) }),
		"addc_co_u32":    flagged3(addCarry),
		"subb_co_u32":    flagged3(subtractBorrow),
		"subbrev_co_u32": flagged3(func(a, b uint32, borrow bool) (uint32, bool) { return subtractBorrow(b, a, borrow) }),
		"add_u32+clamp":  op2(func(a, b uint32) uint32 { return a + min(b, ^a) }),
		"sub_u32+clamp":  op2(func(a, b uint32) uint32 { return a - min(b, a) }),

		"mul_hi_u32":     op2(multiplyHigh[uint32]),
		"mul_hi_i32":     op2(multiplyHigh[int32]),
		"mul_u32_u24":    op2(func(a, b uint32) uint32 { return uint32(low24(a) * low24(b)) }),
		"mul_i32_i24":    op2(func(a, b int32) int32 { return int32(low24(a) * low24(b)) }),
		"mul_hi_u32_u24": op2(func(a, b uint32) uint32 { return uint32(low24(a) * low24(b) >> 32) }),
		"mul_hi_i32_i24": op2(func(a, b int32) int32 { return int32(low24(a) * low24(b) >> 32) }),
		"mad_u32_u24":    op3(func(a, b, c uint32) uint32 { return uint32(low24(a)*low24(b)) + c }),
		"mad_i32_i24":    op3(func(a, b, c int32) int32 { return int32(low24(a)*low24(b)) + c }),
		"mad_u32_u16":    op3(func(a, b uint16, c uint32) uint32 { return uint32(a)*uint32(b) + c }),
		"mad_i32_i16":    op3(func(a, b int16, c int32) int32 { return int32(a)*int32(b) + c }),
		"mul_u64":        op2(multiply[uint64]),
		"mad_nc_u64_u32": op3(func(a, b uint32, c uint64) uint64 { return uint64(a)*uint64(b) + c }),
		"mad_nc_i64_i32": op3(func(a, b int32, c int64) int64 { return int64(a)*int64(b) + c }),
		"mad_u64_u32": flagged3(func(a, b uint32, c uint64) (uint64, bool) {
			sum := uint64(a)*uint64(b) + c
			return sum, sum < c
		}),
		"mad_i64_i32": flagged3(func(a, b int32, c int64) (int64, bool) {
			product := int64(a) * int64(b)
			return product + c, choose(product+c < 0, c < 0, (product < 0) == (c < 0)) // the sum's 65th bit
		}),

		"bfm_b32":               op2(func(size, offset uint32) uint32 { return shiftLeft(shiftLeft[uint32](1, size)-1, offset) }),
		"bfrev_b32":             op1(bits.Reverse32),
		"bcnt_u32_b32":          op2(func(a, b uint32) uint32 { return uint32(bits.OnesCount32(a)) + b }),
		"ffbh_u32 clz_i32_u32":  op1(firstFromTop),
		"ffbh_i32 cls_i32":      op1(func(a int32) int32 { return firstFromTop(uint32(a ^ a>>31)) }),
		"ffbl_b32 ctz_i32_b32":  op1(firstFromBottom[uint32]),
		"alignbit_b32":          op3(func(a, b, n uint32) uint32 { return uint32((uint64(a)<<32 | uint64(b)) >> (n % 32)) }),
		"perm_b32":              op3(permuteBytes),
		"pack_b32_f16":          op2(func(a, b half) uint32 { return uint32(a) | uint32(b)<<16 }),
		"accvgpr_read_b32":      op1(same[uint32]),
		"accvgpr_write_b32":     op1(same[uint32]),
		"accvgpr_mov_b32":       op1(same[uint32]),
		"rcp_f32 rcp_iflag_f32": transcendental(reciprocal),
		"rsq_f32":               transcendental(reciprocalRoot),
		"sqrt_f32":              transcendental(math.Sqrt),
		"exp_f32":               transcendental(math.Exp2),
		"log_f32":               transcendental(math.Log2),
		"rcp_f64":               estimate(reciprocal),
		"rsq_f64":               estimate(reciprocalRoot),
		"sqrt_f64":              estimate(math.Sqrt),

		"cvt_f32_f64":     op1(convert[float64, float32]),
		"cvt_f64_f32":     op1(convert[float32, float64]),
		"cvt_f32_i32":     op1(convert[int32, float32]),
		"cvt_f32_u32":     op1(convert[uint32, float32]),
		"cvt_f64_i32":     op1(convert[int32, float64]),
		"cvt_f64_u32":     op1(convert[uint32, float64]),
		"cvt_i32_f32":     op1(saturate[float32, int32]),
		"cvt_u32_f32":     op1(saturate[float32, uint32]),
		"cvt_i32_f64":     op1(saturate[float64, int32]),
		"cvt_u32_f64":     op1(saturate[float64, uint32]),
		"cvt_i32_i16":     op1(convert[int16, int32]),
		"cvt_u32_u16":     op1(convert[uint16, uint32]),
		"cvt_f32_f16":     op1(half.Float32),
		"cvt_f16_f32":     op1(float16.Fromfloat32),
		"cvt_pk_f16_f32":  op2(packHalves),
		"cvt_pk_bf16_f32": op2(func(low, high float32) uint32 { return roundToBfloat(low) | roundToBfloat(high)<<16 }),
		"cvt_f32_ubyte0":  op1(func(a uint32) float32 { return float32(uint8(a)) }),
		"cvt_f32_ubyte1":  op1(func(a uint32) float32 { return float32(uint8(a >> 8)) }),
		"cvt_f32_ubyte2":  op1(func(a uint32) float32 { return float32(uint8(a >> 16)) }),
		"cvt_f32_ubyte3":  op1(func(a uint32) float32 { return float32(a >> 24) }),
	},
)

// numberOps are the same for floats and integers.
func numberOps[T number]() table {
	return table{
		"add":    op2(add[T]),
		"sub":    op2(subtract[T]),
		"subrev": op2(subtractRev[T]),
		"min":    op2(minNumber[T]),
		"max":    op2(maxNumber[T]),
		"min3":   op3(func(a, b, c T) T { return minNumber(minNumber(a, b), c) }),
		"max3":   op3(func(a, b, c T) T { return maxNumber(maxNumber(a, b), c) }),
		"minmax": op3(func(a, b, c T) T { return maxNumber(minNumber(a, b), c) }),
		"maxmin": op3(func(a, b, c T) T { return minNumber(maxNumber(a, b), c) }),
		"med3":   op3(median[T]),

		"cmp_lt":         op2(func(a, b T) bool { return a < b }),
		"cmp_le":         op2(func(a, b T) bool { return a <= b }),
		"cmp_eq":         op2(func(a, b T) bool { return a == b }),
		"cmp_ge":         op2(func(a, b T) bool { return a >= b }),
		"cmp_gt":         op2(func(a, b T) bool { return a > b }),
		"cmp_lg":         op2(func(a, b T) bool { return a < b || a > b }),
		"cmp_ne cmp_neq": op2(func(a, b T) bool { return a != b }),
	}
}

func floatOps[T float]() table {
	unordered := func(a, b T) bool { return isNaN(a) || isNaN(b) }
	return join(numberOps[T](), table{
		"mul":             op2(multiply[T]),
		"fma fmaak fmamk": op3(fma[T]),
		"fmac":            accumulating(op3(fma[T])),
		"minimum":         op2(func(a, b T) T { return min(a, b) }),
		"maximum":         op2(func(a, b T) T { return max(a, b) }),
		"minimum3":        op3(func(a, b, c T) T { return min(a, b, c) }),
		"maximum3":        op3(func(a, b, c T) T { return max(a, b, c) }),
		"floor":           through[T](math.Floor),
		"ceil":            through[T](math.Ceil),
		"trunc":           through[T](math.Trunc),
		"rndne":           through[T](math.RoundToEven),
		"ldexp":           op2(func(a T, n int32) T { return T(math.Ldexp(float64(a), int(n))) }),
		"frexp_mant":      op1(func(a T) T { mantissa, _ := math.Frexp(float64(a)); return T(mantissa) }),
		"frexp_exp_i32":   op1(func(a T) int32 { _, exponent := math.Frexp(float64(a)); return int32(exponent) }),
		"div_scale":       flagged3(divideScale[T]),
		"div_fmas":        op4(divideFMA[T]),
		"div_fixup":       op3(divideFixup[T]),

		"cmp_class": op2(inClass[T]),
		"cmp_u":     op2(unordered),
		"cmp_o":     op2(func(a, b T) bool { return !unordered(a, b) }),
		"cmp_nlt":   op2(func(a, b T) bool { return a >= b || unordered(a, b) }),
		"cmp_nle":   op2(func(a, b T) bool { return a > b || unordered(a, b) }),
		"cmp_nge":   op2(func(a, b T) bool { return a < b || unordered(a, b) }),
		"cmp_ngt":   op2(func(a, b T) bool { return a <= b || unordered(a, b) }),
		"cmp_nlg":   op2(func(a, b T) bool { return a == b || unordered(a, b) }),
	})
}

func integerOps[T integer]() table {
	return join(numberOps[T](), table{
		"mul_lo":         op2(multiply[T]),
		"mad mad_legacy": op3(func(a, b, c T) T { return a*b + c }),
		"add3":           op3(func(a, b, c T) T { return a + b + c }),
		"xad":            op3(func(a, b, c T) T { return (a ^ b) + c }),
		"lshl_add":       op3(func(a T, n uint32, c T) T { return shiftLeft(a, n) + c }),
		"add_lshl":       op3(func(a, b T, n uint32) T { return shiftLeft(a+b, n) }),
		"ashrrev":        op2(shiftRightRev[T]),
		"bfe":            op3(func(a T, offset, size uint32) T { return bitField(a, offset, size%32) }),
	})
}

func bitOps[T uint16 | uint32 | uint64]() table {
	return table{
		"mov":     op1(same[T]),
		"cndmask": op3(choose[T]),
		"not":     op1(not[T]),
		"and":     op2(and[T]),
		"or":      op2(or[T]),
		"xor":     op2(xor[T]),
		"xnor":    op2(func(a, b T) T { return ^(a ^ b) }),
		"or3":     op3(func(a, b, c T) T { return a | b | c }),
		"xor3":    op3(func(a, b, c T) T { return a ^ b ^ c }),
		"and_or":  op3(func(a, b, c T) T { return a&b | c }),
		"bfi":     op3(func(mask, b, c T) T { return mask&b | c&^mask }),
		"bitop2":  op3(func(a, b T, table uint32) T { return truthTable(a, b, 0, table) }),
		"bitop3":  op4(truthTable[T]),
		"lshlrev": op2(shiftLeftRev[T]),
		"lshrrev": op2(shiftRightRev[T]),
		"lshl_or": op3(func(a T, n uint32, c T) T { return shiftLeft(a, n) | c }),
	}
}

package interpreter

import (
	"fmt"
	"strings"
	"testing"
)

// assemble makes a kernel of instructions parted by semicolons, each 4 bytes long.
func assemble(generation, lanes int, program string) (*kernel, error) {
	k := &kernel{name: "test", lanes: lanes, sharedBytes: 1024, blockRegister: 2}
	for i, text := range strings.Split(program+"; s_endpgm", ";") {
		k.code = append(k.code, instruction{address: 4 * uint64(i), text: strings.TrimSpace(text)})
	}
	problems := map[string]error{}
	k.decode(generation, problems)
	for _, err := range problems {
		return nil, err
	}
	return k, nil
}

const outputAddress = 0x1000

// execute runs one block. Its arguments are the bytes 0x80 to 0x8f, and it may write 4 bytes at outputAddress.
func execute(generation, lanes, threads int, program string) (output []byte, err error) {
	k, err := assemble(generation, lanes, program)
	if err != nil {
		return nil, err
	}
	var m memory
	output = make([]byte, 4)
	m.add(region{start: outputAddress, data: output})
	_, err = k.launch(&m, grid{blocks: 1, threads: threads}, []byte("\x80\x81\x82\x83\x84\x85\x86\x87\x88\x89\x8a\x8b\x8c\x8d\x8e\x8f"))
	return output, err
}

// report stores v9 of the last active lane.
const report = "; s_mov_b64 s[98:99], 0x1000; v_mov_b32 v99, 0; global_store_dword v99, v9, s[98:99]"

func TestInstructions(t *testing.T) {
	const scc = "; s_cselect_b32 s9, 1, 0; v_mov_b32 v9, s9"
	for _, c := range []struct {
		generation, lanes int
		program           string
		want              uint32
	}{
		// Fresh state, masks and lanes.
		{9, 64, "v_mov_b32 v9, v5", junk},
		{9, 64, "v_mov_b32 v9, s5", junk},
		{9, 64, "v_mov_b32 v1, 64; ds_read_b32 v9, v1", junk},
		{9, 64, "v_mov_b32 v9, v0; v_cmp_gt_u32_e32 vcc, 40, v0; s_and_saveexec_b64 s[4:5], vcc", 39},
		{9, 64, "s_mov_b64 exec, 5; v_cmp_eq_u32_e64 s[4:5], v0, v0; v_mov_b32 v9, s4", 5},
		{9, 64, "s_mov_b64 exec, 0; v_cmp_eq_u32_e32 vcc, v0, v0; s_mov_b64 exec, 1; v_mov_b32 v9, vcc_hi", 0},
		{9, 64, "s_mov_b64 exec, 6; s_mov_b64 s[4:5], 15; s_andn2_saveexec_b64 s[4:5], s[4:5]; v_add_u32 v9, s4, v0", 6 + 3},
		{11, 32, "v_mov_b32 v9, v0; v_cmpx_gt_u32_e32 7, v0", 6},
		{11, 32, "v_mov_b32 v9, 1; s_mov_b32 vcc_lo, 0; s_cbranch_vccz 1; v_mov_b32 v9, 2", 1},
		{9, 64, "v_mov_b32 v9, 0; s_mov_b32 s4, 3; v_add_u32 v9, s4, v9; s_add_i32 s4, s4, -1; s_cmp_lg_u32 s4, 0; s_cbranch_scc1 65532", 6},
		{9, 64, "v_mov_b32 v1, 160; ds_bpermute_b32 v9, v1, v0", 40},
		{11, 32, "v_mov_b32 v1, 160; ds_bpermute_b32 v9, v1, v0", 8},
		{9, 64, "v_mov_b32 v1, 160; s_mov_b64 exec, 1; ds_bpermute_b32 v9, v1, v1", 0},
		{9, 64, "v_mbcnt_lo_u32_b32 v9, -1, 0; v_mbcnt_hi_u32_b32 v9, 5, v9", 34},
		{9, 64, "s_mov_b64 exec, 24; v_readfirstlane_b32 s4, v0; v_writelane_b32 v1, s4, 50; v_readlane_b32 s5, v1, 50; v_mov_b32 v9, s5", 3},
		{11, 32, "v_mov_b32 v1, 7; v_dual_mov_b32 v1, 1 :: v_dual_add_nc_u32 v9, v1, v1", 14},
		{9, 64, "v_mov_b32 v1, 7; v_swap_b32 v1, v9; v_sub_u32 v9, v1, v9", junk - 7},
		{9, 64, "v_accvgpr_write_b32 a9, 5; v_mov_b32 v9, 6; v_accvgpr_read_b32 v9, a9", 5},

		// Constants.
		{9, 64, "v_mov_b32 v9, -0.5", 0xbf000000},
		{9, 64, "v_add_f64 v[8:9], 0x40862000, 0", 0x40862000},
		{9, 64, "v_mov_b64 v[8:9], 0x80000000", 0},
		{9, 64, "v_mov_b64 v[8:9], -2", 0xffffffff},
		{9, 64, "v_ashrrev_i64 v[8:9], 0, 0x80000000", 0xffffffff},
		{gfx125, 32, "v_add_f64_e32 v[8:9], 0xbfe62e42fee00000, 0", 0xbfe62e42},
		{gfx125, 32, "v_ashrrev_i64 v[8:9], 0, lit64(0x80000000)", 0},
		{9, 64, "s_movk_i32 s4, 0xfff0; s_addk_i32 s4, 0x8000; v_mov_b32 v9, s4", 0xffff7ff0},

		// Integers.
		{9, 64, "v_add_co_u32_e32 v8, vcc, -1, v0; v_addc_co_u32_e32 v9, vcc, 1, 1, vcc", 3},
		{11, 32, "v_sub_co_u32 v8, s4, 0, v0; v_subrev_co_ci_u32_e64 v9, null, 1, 5, s4", 3},
		{9, 64, "v_sub_u32_e64 v9, 3, 5 clamp", 0},
		{9, 64, "v_mul_i32_i24 v9, 0x1ffffff, 3", 0xfffffffd},
		{9, 64, "v_mul_hi_u32 v9, -1, -1", 0xfffffffe},
		{9, 64, "v_mul_hi_i32 v9, -1, 2", 0xffffffff},
		{9, 64, "v_mad_i64_i32 v[8:9], vcc, -2, 3, 5", 0xffffffff},
		{gfx125, 32, "v_mad_nc_i64_i32 v[8:9], -2, 3, 5", 0xffffffff},
		{gfx125, 32, "v_mad_nc_u64_u32 v[8:9], -2, 3, 6", 3},
		{gfx125, 32, "v_mul_u64_e32 v[8:9], 0x180000000, 6", 9},
		{gfx125, 32, "v_dual_mov_b32 v1, 0 :: v_dual_bitop2_b32 v9, 12, 10 bitop3:0x14", 6},
		{9, 64, "v_bfe_i32 v9, 0xa50, 4, 8", 0xffffffa5},
		{9, 64, "v_lshlrev_b32 v9, 33, 1", 2},
		{9, 64, "v_perm_b32 v9, 0x84030201, 0xa0b0c0d, 0xb0c0401", 0xff00010c},
		{9, 64, "v_alignbit_b32 v9, 0x12, 0x34000000, 24", 0x1234},
		{9, 64, "v_bfi_b32 v9, 0xf0, 0x123, 0x456", 0x426},
		{9, 64, "v_bitop3_b32 v9, 0xf0, 0xcc, 0xaa bitop3:0x6a", 0x6a},
		{9, 64, "v_ffbh_u32 v9, 0", 0xffffffff},
		{9, 64, "v_med3_i32 v9, 9, -3, 4", 4},
		{11, 32, "v_minmax_i32 v9, 9, 2, 4", 4},
		{9, 64, "s_bfe_i64 s[4:5], 0x80000000, 0x200000; v_mov_b32 v9, s5", 0xffffffff},
		{9, 64, "s_add_u32 s4, -1, 1" + scc, 1},
		{9, 64, "s_add_i32 s4, -1, 1" + scc, 0},
		{9, 64, "s_and_b64 s[4:5], 1, 2" + scc, 0},
		{9, 64, "s_cmp_lt_u32 -1, 1; s_mul_i32 s4, 2, 3" + scc, 0},
		{9, 64, "s_cmpk_lt_i32 0, 0xffff" + scc, 0},
		{12, 32, "s_cmp_lt_f32 1.0, -1.0" + scc, 0},

		// Floats.
		{9, 64, "v_mov_b32 v1, -2.0; v_fma_f32 v9, -|v1|, 2.0, 1.0", 0xc0400000},
		{9, 64, "v_max_f32 v9, v1, 2.0", 0x40000000},
		{12, 32, "v_maximum_f32 v1, v1, 2.0; v_cmp_u_f32_e32 vcc_lo, v1, v1; v_cndmask_b32_e32 v9, 0, 1, vcc_lo", 1},
		{9, 64, "v_add_f32_e64 v9, 2.0, 2.0 clamp", 0x3f800000},
		{9, 64, "v_cmp_lg_f32 s[4:5], v1, 0; v_cmp_neq_f32 s[6:7], v1, 0; v_sub_u32 v9, s4, s6", 1},
		{9, 64, "v_cmp_class_f32 vcc, 0x80000001, 16; v_mov_b32 v9, vcc_hi", 0xffffffff},
		{9, 64, "v_cvt_i32_f32 v9, 0x7f000000", 0x7fffffff},
		{9, 64, "v_cvt_u32_f32 v9, -2.0", 0},
		{9, 64, "v_exp_f32 v9, 0xc3020000", 0}, // 2^-130
		{9, 64, "v_log_f32 v9, 1", 0xff800000},
		{12, 32, "v_s_rcp_f32 s4, 4.0; s_fmac_f32 s4, 2.0, 1.0; v_mov_b32 v9, s4", 0x40100000},
		{9, 64, "v_cvt_pk_bf16_f32 v9, 0x3f808000, 0x3f818000", 0x3f823f80},

		// Parts of registers, and pairs of them.
		{9, 64, "v_cvt_f16_f32_e32 v9, 1.0", 0x3c00},
		{10, 32, "v_cvt_f16_f32_e32 v9, 1.0", junk&^0xffff | 0x3c00},
		{11, 32, "v_add_f16_e32 v9.h, 1.0, 2.0", 0x42000000 | junk&0xffff},
		{9, 64, "v_mov_b32 v1, 0x8100; v_add_u32_sdwa v9, sext(v1), v1 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:BYTE_1 src1_sel:BYTE_0", 0xff810000},
		{9, 64, "v_mov_b32 v1, 0x40003c00; v_fma_mix_f32 v9, -v1, v1, 0.5 op_sel:[1,0,0] op_sel_hi:[1,1,0]", 0xbfc00000},
		{9, 64, "v_fma_mixhi_f16 v9, 2.0, 2.0, 0", 0x44000000 | junk&0xffff},
		{9, 64, "v_mov_b32 v1, 0x40003c00; v_pk_mul_f16 v9, v1, v1 op_sel:[1,0] neg_hi:[0,1]", 0xc4004000},
		{9, 64, "v_mov_b32 v8, 1.0; v_mov_b32 v9, 4.0; v_pk_add_f32 v[8:9], v[8:9], v[8:9] op_sel_hi:[0,1] neg_hi:[0,1]", 0xc0400000},
		{9, 64, "v_mov_b32 v8, 3; v_pk_mov_b32 v[8:9], v[8:9], v[8:9] op_sel:[1,0]", 3},

		// Memory.
		{9, 64, "s_load_dwordx2 s[4:5], s[0:1], 0x6; v_mov_b32 v9, s5", 0x8b8a8988},
		{9, 64, "v_mov_b32 v1, 8; global_load_sshort v9, v1, s[0:1] offset:-2", 0xffff8786},
		{gfx125, 32, "v_mov_b32 v1, -1; global_load_b32 v9, v1, s[0:1] offset:8 scale_offset", 0x87868584},
		{gfx125, 32, "s_mov_b32 s4, 1; s_load_b64 s[4:5], s[0:1], s4 offset:0x0 scale_offset; v_mov_b32 v9, s4", 0x8b8a8988},
		{11, 32, "v_mov_b32 v1, 0; global_load_d16_hi_b16 v9, v1, s[0:1]", 0x81800000 | junk&0xffff},
		{9, 64, "v_mov_b32 v1, 4; ds_write2st64_b32 v1, v1, v0 offset1:2; ds_read2_b32 v[8:9], v1 offset1:128", 63},
		{11, 32, "v_mov_b32 v1, 0; v_mov_b32 v2, 0x12345678; ds_store_b16_d16_hi v1, v2; ds_load_u8 v9, v1 offset:1", 0x12},
	} {
		output, err := execute(c.generation, c.lanes, c.lanes, c.program+report)
		if err != nil {
			t.Errorf("%s: %v", c.program, err)
		} else if got := formats["b32"].load(output, 0, 0); got != c.want {
			t.Errorf("%s: got %#x, want %#x", c.program, got, c.want)
		}
	}
}

var refusals = map[string]string{
	"v_sad_u8 v0, 1, 2, 3":                               "unknown instruction",
	"scratch_load_dword v0, off, s0":                     "unknown instruction",
	"s_sendmsg sendmsg(MSG_INTERRUPT)":                   "unknown instruction",
	"v_add_f32_e64 v0, v0, v0 mul:2":                     "unknown modifiers [mul]",
	"v_mov_b32 v0, src_shared_base":                      "unknown operand",
	"v_add_f64 v[0:1], v0, 0":                            "does not hold a value of 64 bits",
	"v_add_u32 v0, v0":                                   "2 operands, where 3 are expected",
	"s_branch 100":                                       "no instruction",
	"s_branch 65535":                                     "does not end",
	"s_trap 2":                                           "trapped",
	"global_load_dword v0, v[2:3], off":                  "out of bounds",
	"s_load_dwordx2 s[4:5], s[0:1], 0xc":                 "8 bytes at offset 12 of the 16",
	"v_mov_b32 v1, 1021; ds_read_b32 v1, v1":             "4 bytes at offset 1021 of the 1024",
	"v_mov_b32 v1, 0; ds_write_b32 v1, v1":               "a race",
	report[2:] + " offset:1":                             "4 bytes at offset 1 of the 4",
	report[2:] + " offset:-1":                            "below every allocation",
	"v_mov_b32 v1, 0; global_store_dword v1, v1, s[0:1]": "constant memory",
	fmt.Sprintf(exchange, "s_nop 0", "s_barrier"):        "a race",
	fmt.Sprintf(exchange, "s_barrier", "s_nop 0"):        "a race",
}

// exchange has two waves write their own words, read each other's, and write again.
const exchange = "v_lshlrev_b32 v1, 2, v0; v_xor_b32 v2, 0x100, v1; ds_write_b32 v1, v0; %s; ds_read_b32 v9, v2; %s; ds_write_b32 v1, v0"

func TestRefusals(t *testing.T) {
	for program, want := range refusals {
		if _, err := execute(9, 64, 128, program); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", program, err, want)
		}
	}
}

func TestBarriersOrderWaves(t *testing.T) {
	output, err := execute(9, 64, 128, fmt.Sprintf(exchange, "s_barrier", "s_barrier")+report)
	if err != nil || output[0] != 63 {
		t.Errorf("the last thread read %v, %v", output, err)
	}
}

// FuzzInstruction wants an error, and never a panic, from any one instruction.
func FuzzInstruction(f *testing.F) {
	for program := range refusals {
		f.Add(program)
	}
	f.Add("v_pk_fma_f32 v[8:9], v[28:29], s[34:35], 0 op_sel_hi:[0,1,1] neg_lo:[1,0,0]")
	f.Add("v_dual_fmaak_f32 v14, v9, v14, 0x3e924925 :: v_dual_cndmask_b32 v5, v7, v5")
	f.Add("v_cmpx_ge_i32_sdwa v1, sext(v2) src0_sel:WORD_1 src1_sel:DWORD")
	f.Add("ds_load_2addr_stride64_b64 v[1:4], v0 offset1:4")
	f.Add("s_and_not1_saveexec_b32 s2, s3")
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(text, "branch") {
			t.Skip("a loop takes long to be refused")
		}
		_, _ = execute(9, 64, 64, text)
		_, _ = execute(11, 32, 32, text)
	})
}

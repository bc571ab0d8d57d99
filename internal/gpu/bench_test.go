//go:build linux && (amd64 || arm64)

package gpu_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gornnt/rnnt"
	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/cuda"
)

// BenchmarkGEMM times a bfloat16 joiner's forward and backward steps with cuBLASLt, and with the embedded kernel.
func BenchmarkGEMM(b *testing.B) {
	hardware(b, "cuda")
	b.Run("cuBLASLt", func(b *testing.B) { timeJoiner(b, open(b, "cuda")) })
	b.Run("embedded", func(b *testing.B) {
		timeJoiner(b, open(b, register(func() (gpu.Driver, error) { return cuda.LoadFrom("libcuda.so.1") })))
	})
}

func timeJoiner(b *testing.B, d *rnnt.Device) {
	const B, T, U, H, V = 30, 330, 70, 768, 500 // an H beyond the fused kernel's, so that all four products are GEMMs
	keep := func(t rnnt.Tensor, err error) rnnt.Tensor {
		must(b, err)
		b.Cleanup(func() { must(b, t.Free()) })
		return t
	}
	rng := rand.New(rand.NewPCG(0, 0))
	// random gives values of either sign, from 2^exponent to twice that.
	random := func(exponent, count int, shape ...int) rnnt.Tensor {
		values := make([]rnnt.BFloat16, count)
		for i := range values {
			values[i] = rnnt.BFloat16(rng.Uint32()&0x807f) | rnnt.BFloat16(127+exponent)<<7
		}
		return keep(d.Upload(rnnt.Host(values, shape...)))
	}
	filled := func(value int32, count int, shape ...int) rnnt.Tensor {
		return keep(d.Upload(rnnt.Host(slices.Repeat([]int32{value}, count), shape...)))
	}
	batch := rnnt.Batch{
		Joiner: &rnnt.Joiner{
			Encoder: random(-1, B*T*H, B, T, H), Predictor: random(-1, B*(U+1)*H, B, U+1, H), Weight: random(-6, V*H, V, H),
			SkipThreshold: new(0.0),
		},
		Targets: filled(1, B*U, B, U), LogitLengths: filled(T, B), TargetLengths: filled(U, B),
	}
	costs := keep(d.Alloc(rnnt.F32, B))
	grads := rnnt.Gradients{
		Encoder: keep(d.Alloc(rnnt.BF16, B, T, H)), Predictor: keep(d.Alloc(rnnt.BF16, B, U+1, H)), Weight: keep(d.Alloc(rnnt.BF16, V, H)),
	}
	var w rnnt.Workspace
	step := func() {
		must(b, rnnt.Forward(b.Context(), &w, batch, rnnt.Options{}, costs))
		must(b, rnnt.Backward(b.Context(), &w, batch, rnnt.Options{}, rnnt.Tensor{}, grads))
		must(b, d.Synchronize())
	}
	step()
	for b.Loop() {
		step()
	}
	must(b, w.Free())
}

// BenchmarkFirstGEMMs times a joiner's three kinds of GEMM with a new handle of cuBLASLt, with and without the check before them.
// The library loads its kernels once in a process, so give each case a process of its own, and -benchtime 1x.
func BenchmarkFirstGEMMs(b *testing.B) {
	hardware(b, "cuda")
	for _, dtype := range []backend.DType{backend.BF16, backend.F32} {
		b.Run(backend.DTypeNames[dtype]+"/checked", func(b *testing.B) { timeFirstGEMMs(b, dtype, true) })
		b.Run(backend.DTypeNames[dtype]+"/trusted", func(b *testing.B) { timeFirstGEMMs(b, dtype, false) })
	}
}

func timeFirstGEMMs(b *testing.B, dtype backend.DType, checked bool) {
	const rows, h, v = 16384, 768, 504
	driver, err := cuda.Load()
	must(b, err)
	for b.Loop() {
		b.StopTimer()
		device, err := gpu.NewMultiplier(driver, dtype)
		must(b, err)
		alloc := func(bytes int) uintptr {
			address, err := device.Alloc(bytes)
			must(b, err)
			b.Cleanup(func() { must(b, device.Free(address)) })
			return address
		}
		activations, logits, weight, bias, sums := alloc(4*rows*h), alloc(4*rows*v), alloc(4*v*h), alloc(4*v), alloc(4*v*h)
		device.Scratch, device.ScratchBytes = alloc(32*v*h), 32*v*h
		b.StartTimer()
		for _, m := range []gpu.GEMM{
			{A: activations, AM: h, AK: 1, B: weight, BN: h, BK: 1, Bias: bias, C: logits, M: rows, N: v, K: h},
			{A: logits, AM: 1, AK: v, B: activations, BN: 1, BK: h, C: sums, M: v, N: h, K: rows, Output: gpu.StoreWide},
			{A: logits, AM: v, AK: 1, B: weight, BN: 1, BK: h, C: activations, M: rows, N: h, K: v},
		} {
			if !checked {
				device.Trust(m)
			}
			must(b, device.Multiply(m))
		}
		must(b, device.Synchronize())
		if got := device.GEMM(); got.Slow {
			b.Fatalf("cuBLASLt was not used: %s", got.Reason)
		}
	}
}

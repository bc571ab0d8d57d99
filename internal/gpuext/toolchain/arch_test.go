package toolchain

import (
	"slices"
	"strings"
	"testing"
)

func TestArchLists(t *testing.T) {
	host := &Host{Env: map[string]string{}, Root: t.TempDir()}
	cuda, rocm := host.CUDAArchs, host.ROCmArchs
	for _, c := range []struct {
		parse      func(string) ([]string, error)
		list, want string
	}{
		{cuda, " 9.0+PTX;;8.0 , 8.0\t", "sm_80 sm_90 compute_90"},
		{cuda, `"12.0 + ptx;7.5"`, "sm_75 sm_120 compute_120"},
		{cuda, "sm_90a,compute_80,100f,sm86", "compute_80 sm_86 sm_90a sm_100f"},
		{cuda, "Ampere;Volta+Tegra", "sm_72 sm_80 sm_86 compute_86"},
		{cuda, "Rubin;10.7a", "sm_107a sm_107 compute_107"},
		{cuda, "9", `"9" is no NVIDIA architecture`},
		{cuda, "gfx942", "is no NVIDIA architecture"},
		{cuda, "native", "set TORCH_CUDA_ARCH_LIST"},
		{rocm, "gfx1100; GFX942 ,gfx942;", "gfx942 gfx1100"},
		{rocm, "gfx90a:sramecc+:xnack- gfx10-3-generic", "gfx10-3-generic gfx90a:sramecc+:xnack-"},
		{rocm, "gfx1250 gfx1153 gfx1152 gfx1032 gfx1031", "gfx1031 gfx1032 gfx1152 gfx1153 gfx1250"},
		{rocm, "gfx942$(x)", "is no AMD architecture"},
		{rocm, "native", "set PYTORCH_ROCM_ARCH"},
	} {
		archs, err := c.parse(c.list)
		if err == nil && strings.Join(archs, " ") != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q: got %v, %v; want %s", c.list, archs, err, c.want)
		}
	}
}

func TestNativeIsTheCards(t *testing.T) {
	root := t.TempDir()
	write(t, root+"/nvidia-smi", "#!/bin/sh\necho 10.0; echo 8.6; echo '[N/A]'; echo 8.6\n")
	for node, version := range map[string]string{"0": "0", "1": "90010", "2": "110501", "3": "90010"} {
		write(t, root+"/sys/class/kfd/kfd/topology/nodes/"+node+"/properties", "simd_count 4\ngfx_target_version "+version+"\n")
	}
	host := Host{Env: map[string]string{"PATH": root}, Root: root}
	if got, err := host.CUDAArchs("native"); !slices.Equal(got, []string{"sm_86", "sm_100", "compute_100"}) {
		t.Error(got, err)
	}
	if got, err := host.ROCmArchs("native"); !slices.Equal(got, []string{"gfx90a", "gfx1151"}) {
		t.Error(got, err)
	}
}

// What is accepted is safe in a command, and means the same when it is read again.
func FuzzArchs(f *testing.F) {
	for _, seed := range []string{"8.0;9.0a+PTX Ada", "gfx90a:xnack+,gfx11-generic", "compute_120f"} {
		f.Add(seed)
	}
	host := &Host{Env: map[string]string{}, Root: f.TempDir()}
	f.Fuzz(func(t *testing.T, list string) {
		for _, parse := range []func(string) ([]string, error){host.CUDAArchs, host.ROCmArchs} {
			archs, err := parse(list)
			if err != nil {
				continue
			}
			again, err := parse(strings.Join(archs, ";"))
			if err != nil || !slices.Equal(archs, again) || strings.Trim(strings.Join(archs, ""), "abcdefghijklmnopqrstuvwxyz0123456789_:+-") != "" {
				t.Errorf("%q gave %v, then %v, %v", list, archs, again, err)
			}
		}
	})
}

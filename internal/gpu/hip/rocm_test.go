//go:build linux && (amd64 || arm64)

package hip

import (
	"bytes"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/gornnt/rnnt/internal/gpu"
	"github.com/gornnt/rnnt/internal/gpu/dl"
	"github.com/gornnt/rnnt/internal/gpu/kernels"
	"github.com/gornnt/rnnt/internal/testtool"
)

// realROCm returns the folder of AMD's own libraries.
func realROCm(t *testing.T) string {
	root := filepath.Join(os.Getenv("GORNNT_TOOLS"), "rocm")
	if newestIn(filepath.Join(root, "lib"), runtimeName) == "" {
		testtool.Missing(t, "no ROCm in %s", root)
	}
	return root
}

func TestRealRuntimeWithNoCard(t *testing.T) {
	root := realROCm(t)
	if _, err := os.Stat("/dev/kfd"); err == nil {
		t.Skip("this machine has an AMD card")
	}
	// All that the child prints is compared, so the runtime must also start and end in silence.
	got := loadInChild(t, t.TempDir(), "ROCM_PATH="+root)
	if !strings.HasPrefix(got, "unavailable: the HIP runtime "+root) || !strings.Contains(got, "found no card") || !strings.HasSuffix(got, "ROCR_VISIBLE_DEVICES") {
		t.Error(got)
	}
}

func TestRealRuntimeThatIsTooOld(t *testing.T) {
	found, _ := filepath.Glob("/usr/lib/*/libamdhip64.so.5")
	if len(found) == 0 {
		t.Skip("this machine has no ROCm 5")
	}
	wantText(t, loadInChild(t, t.TempDir(), "CHILD_HAS="+found[0]), "unavailable: the HIP runtime is too old", "libamdhip64.so.5")
}

// comgr is the library with which the runtime reads code objects. Its handles are one word each.
type comgr struct {
	*testing.T
	lib *dl.Library
}

//go:uintptrescapes
func (c comgr) call(name string, args ...uintptr) {
	c.Helper()
	f := c.lib.Func("amd_comgr_" + name)
	must(c.T, c.lib.Err())
	if status := int32(f.Call(args...)); status != 0 {
		c.Fatalf("%s failed with status %d", f.Name, status)
	}
}

// get calls a function whose last parameter takes its result.
//
//go:uintptrescapes
func (c comgr) get(name string, args ...uintptr) uintptr {
	c.Helper()
	var pinner runtime.Pinner
	defer pinner.Unpin()
	result := new(uintptr)
	pinner.Pin(result)
	c.call(name, append(args, uintptr(unsafe.Pointer(result)))...)
	return *result
}

func (c comgr) text(name string, handle uintptr) string {
	var size uintptr
	c.call(name, handle, uintptr(unsafe.Pointer(&size)), 0)
	buffer := make([]byte, size+1)
	c.call(name, handle, uintptr(unsafe.Pointer(&size)), uintptr(unsafe.Pointer(&buffer[0])))
	return dl.Text(buffer)
}

func (c comgr) data(kind uintptr, content []byte) uintptr {
	handle := c.get("create_data", kind)
	c.Cleanup(func() { c.call("release_data", handle) })
	c.call("set_data", handle, uintptr(len(content)), uintptr(unsafe.Pointer(&content[0])))
	return handle
}

func (c comgr) child(node uintptr, key string) uintptr {
	return c.get("metadata_lookup", node, uintptr(unsafe.Pointer(dl.CString(key))))
}

func TestComgrReadsEachObject(t *testing.T) {
	const executableKind, fatbinKind, triple = 0x8, 0x10, "amdgcn-amd-amdhsa--"
	lib, err := dl.Open(filepath.Join(realROCm(t), "lib", "libamd_comgr.so"))
	must(t, err)
	bundle, err := kernels.ROCmBundle()
	must(t, err)
	var known []string
	for i := range (comgr{t, lib}).get("get_isa_count") {
		known = append(known, dl.String(comgr{t, lib}.get("get_isa_name", i)))
	}
	for _, target := range kernels.ROCmTargets {
		t.Run(target, func(t *testing.T) {
			if slices.Contains([]string{"gfx950", "gfx1153", "gfx1250"}, target) && !slices.Contains(known, triple+target) {
				t.Skip("this comgr is older than the target")
			}
			c := comgr{t, lib}
			object, err := kernels.ROCm(target)
			must(t, err)

			features := []string{""}
			if target == "gfx900" {
				features = []string{":xnack-", ":xnack+"}
			} else if kernels.ROCmLanes(target) == 64 {
				features = []string{":sramecc+:xnack-", ":sramecc+:xnack+", ":sramecc-:xnack-"}
			}
			for _, f := range features {
				query := struct {
					isa          *byte
					size, offset uint64
				}{isa: dl.CString(triple + target + f)}
				c.call("lookup_code_object", c.data(fatbinKind, bundle), uintptr(unsafe.Pointer(&query)), 1)
				if !bytes.Equal(bundle[query.offset:][:query.size], object) {
					t.Errorf("for %s, comgr finds %d bytes at %d, which are not what the binding loads", target+f, query.size, query.offset)
				}
			}

			data := c.data(executableKind, object)
			if isa := c.text("get_data_isa_name", data); isa != triple+target {
				t.Errorf("the object is for %s", isa)
			}
			list := c.child(c.get("get_data_metadata", data), "amdhsa.kernels")
			var names []string
			for i := range c.get("get_metadata_list_size", list) {
				kernel := c.get("index_list_metadata", list, i)
				field := func(node uintptr, key string) string { return c.text("get_metadata_string", c.child(node, key)) }
				name, parameters := field(kernel, ".name"), c.child(kernel, ".args")
				names = append(names, name)
				c.get("symbol_lookup", data, uintptr(unsafe.Pointer(dl.CString(field(kernel, ".symbol")))))
				if lanes := field(kernel, ".wavefront_size"); lanes != strconv.Itoa(kernels.ROCmLanes(target)) {
					t.Errorf("%s has %s lanes", name, lanes)
				}
				// Launch passes two parameters, from which the runtime copies the sizes that are given here.
				// A struct of one pointer is listed as that pointer.
				if count := c.get("get_metadata_list_size", parameters); count != 2 {
					t.Fatalf("%s has %d parameters", name, count)
				}
				for j := range uintptr(2) {
					if kind := field(c.get("index_list_metadata", parameters, j), ".value_kind"); kind != "by_value" && kind != "global_buffer" {
						t.Errorf("parameter %d of %s is %s", j, name, kind)
					}
				}
			}
			if slices.Sort(names); !slices.Equal(names, slices.Sorted(slices.Values(gpu.KernelNames(target)))) {
				t.Errorf("the kernels are %v", names)
			}
		})
	}
}

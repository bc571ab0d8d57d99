package wheel

import (
	"maps"
	"slices"
	"strings"

	"github.com/gornnt/rnnt/internal/gpuext/pyscan"
)

// replay is the second run of the wheel's imports, in which the files that have faults fail.
// Its methods do nothing in the first run, where it is nil.
type replay struct {
	*site
	broken  map[*file][]int // the indices of the faults that stop each file
	entries map[*file]bool  // the files that are loaded for their own sake, and not for another's need
	tried   map[*file]bool
	deep    bool // an extension that is broken may be imported by another
}

// markOptional gives each fault the files that it stops, and marks it if the import needs none of them.
//
// The import needs what it imports or opens on its way, also through another extension that holds the dotted name.
// It does not need what a try catches the failure of, unless the handler raises, its fallback fails too, or register_fake
// later names one of its operators. Nor does it need what only uncalled functions load, or what it never reaches,
// unless that is leftToUser.
func (au *auditor) markOptional() {
	r := &replay{site: au.site, broken: map[*file][]int{}, entries: map[*file]bool{}, tried: map[*file]bool{}}
	r.collect(au)
	if len(r.broken) == 0 {
		return
	}
	in := &interpreter{simulation: au.simulation, replay: r, modules: map[string]failures{}}
	var failed failures
	for _, root := range au.roots() {
		failed = failed.and(in.importPath(root, false))
	}
	needed := map[int]bool{}
	for _, f := range slices.SortedFunc(maps.Keys(r.broken), comparePaths) {
		if !r.entries[f] && !r.tried[f] {
			continue
		}
		isNeeded := slices.ContainsFunc(failed, func(one failure) bool { return one.file == f }) || r.leftToUser(f)
		for _, at := range r.broken[f] {
			fault := &au.report.Faults[at]
			needed[at] = needed[at] || isNeeded
			fault.Affects, fault.Optional = append(fault.Affects, au.show(f.path)), !needed[at]
		}
	}
}

func (r *replay) collect(au *auditor) {
	add := func(f *file, faults []int) {
		for _, at := range faults {
			if au.report.Faults[at].Kind.stopsLoading() && !slices.Contains(r.broken[f], at) {
				r.broken[f] = append(r.broken[f], at)
			}
		}
	}
	for installed, faults := range au.faultsOfFile {
		if f := au.own.files[installed]; f != nil {
			add(f, faults)
			r.entries[f] = !au.loaded[installed]
		}
	}
	for l, o := range au.files {
		if f := au.own.files[o.Path]; f != nil {
			r.entries[f] = r.entries[f] || o == l.Fresh[0]
			for _, other := range o.Closure() {
				add(f, au.faultsOfObject[other])
				add(f, au.faultsOfFile[other.Path])
			}
		}
	}
	for f := range r.broken {
		r.deep = r.deep || isExtension(f) && !r.onDemand(f)
	}
}

// leftToUser reports whether a file is one that users load themselves. That is taken to be so in a
// package whose import loads no native code, unless the package loads the file on demand.
func (r *replay) leftToUser(f *file) bool {
	for other := range r.tried {
		if r.topLevel(other.path) == r.topLevel(f.path) || f.elf != nil && f.elf.Program {
			return false
		}
	}
	return !r.onDemand(f)
}

// reopen stands for loading a file.
func (in *interpreter) reopen(f *file, class pyscan.Errors) failures {
	r := in.replay
	if !in.isOwn(f.path) {
		return nil
	}
	r.tried[f] = true
	if len(r.broken[f]) > 0 {
		return failures{{class: class, file: f}}
	}
	if !r.deep || class != pyscan.NotImported {
		return nil
	}
	// An extension imports another by a dotted name in a C string, as with Cython's cimport.
	var failed failures
	for _, dotted := range f.stringsFrom(in.ctx, in.topLevel(f.path)+".") {
		module := in.packages + "/" + strings.ReplaceAll(dotted, ".", "/")
		if other, _ := in.extension(module); other != nil && other != f && in.isOwn(other.path) && !in.onDemand(other) {
			failed = failed.and(in.importPath(module, false))
		}
	}
	return failed
}

// openUnknown stands for opening a library whose name is computed. It fails if every library of
// the package that could be meant does.
func (r *replay) openUnknown(source *file) failures {
	if r == nil {
		return nil
	}
	dir := r.packages
	if pkg := dir + "/" + r.topLevel(source.path); pkg != source.path {
		dir = pkg
	}
	var failed failures
	for _, f := range r.own.libraries(dir) {
		if !r.entries[f] || isExtension(f) {
			continue
		}
		if r.tried[f] = true; len(r.broken[f]) == 0 {
			return nil
		}
		failed = append(failed, failure{class: pyscan.NotOpened, file: f})
	}
	return failed
}

// needOperator stands for torch.library.register_fake("namespace::name"). That raises if the library
// with the operator's schema has not loaded, even where the failure itself was caught.
func (r *replay) needOperator(qualified string) failures {
	_, name, ok := strings.Cut(qualified, "::")
	if r == nil || !ok {
		return nil
	}
	var failed failures
	for _, f := range slices.SortedFunc(maps.Keys(r.tried), comparePaths) {
		if len(f.stringsFrom(r.ctx, name+"(Tensor")) > 0 {
			if len(r.broken[f]) == 0 {
				return nil
			}
			failed = append(failed, failure{class: pyscan.OtherError, file: f})
		}
	}
	return failed
}

package wheel

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"

	"github.com/gornnt/rnnt/internal/gpuext/gpuimage"
	"github.com/gornnt/rnnt/internal/gpuext/ldso"
	"github.com/gornnt/rnnt/internal/gpuext/manylinux"
)

// Options say what a wheel is installed beside, and what is asked of it.
type Options struct {
	With              []string // wheels and folders
	Exclude           []string // patterns for libraries that the user's machine is taken to have
	RequireArch       []string // GPU targets, as gpuimage.ParseTargets returns them
	AllowSecondOpenMP bool
	AllowOptional     bool // faults in files that the import does not need are warnings
	AllowISALevels    bool // so is a need for x86-64-v3 or v4
}

// Audit says whether a wheel will load on a clean machine. It runs none of the wheel's code. An
// error means that the wheel or an option could not be read; what is wrong with a readable wheel is
// in the report.
func Audit(ctx context.Context, wheelPath string, opts Options) (*Report, error) {
	a, with, err := openInputs(wheelPath, opts)
	if err != nil {
		return nil, err
	}
	defer a.Close()
	defer with.Close()
	return audit(ctx, a, with, opts)
}

func openInputs(wheelPath string, opts Options) (*archive, *neighbours, error) {
	if err := globs(opts.Exclude).check(); err != nil {
		return nil, nil, err
	}
	a, err := openArchive(wheelPath)
	if err != nil {
		return nil, nil, err
	}
	if _, err := a.name.arch(); err != nil {
		a.Close()
		return nil, nil, fmt.Errorf("%s: %w", wheelPath, err)
	}
	metadata, err := a.metadata("METADATA")
	if err != nil {
		a.Close()
		return nil, nil, err
	}
	with, err := openNeighbours(opts.With, a.name, metadata)
	if err != nil {
		a.Close()
		return nil, nil, err
	}
	return a, with, nil
}

func audit(ctx context.Context, a *archive, with *neighbours, opts Options) (*Report, error) {
	text, err := a.metadata("RECORD")
	if err != nil {
		return nil, err
	}
	rec := parseRecord(text)
	if err := a.inspect(ctx, rec.algorithm, true); err != nil {
		return nil, err
	}
	au, err := newAuditor(a, newSite(ctx, a, with), opts)
	if err != nil {
		return nil, err
	}
	au.checkLoading()
	au.checkPlatformTags()
	au.checkStableABI()
	au.checkTorchPin()
	au.checkTorchFound()
	au.checkGPUTargets()
	for _, f := range rec.check(a) {
		au.fault(f)
	}
	if err := au.checkWheelFile(); err != nil {
		return nil, err
	}
	return au.finish(), nil
}

// auditor turns a simulation into a report.
type auditor struct {
	*simulation
	archive  *archive
	opts     Options
	metadata string

	report    Report
	faultAt   map[[2]string]int // by kind and name
	needs     []requirement
	hints     int
	mentioned map[string]bool

	// The indices of the faults that a file has in one process, and those that it has in any.
	faultsOfObject map[*ldso.Object][]int
	faultsOfFile   map[string][]int
}

func newAuditor(a *archive, s *site, opts Options) (*auditor, error) {
	metadata, err := a.metadata("METADATA")
	if err != nil {
		return nil, err
	}
	sim, err := simulate(s, targetOf(a, opts))
	if err != nil {
		return nil, err
	}
	return &auditor{
		simulation: sim, archive: a, opts: opts, metadata: metadata,
		report:  Report{Wheel: a.name.String(), Faults: []Fault{}, Warnings: []string{}, Libraries: []Library{}},
		faultAt: map[[2]string]int{}, mentioned: map[string]bool{},
		faultsOfObject: map[*ldso.Object][]int{}, faultsOfFile: map[string][]int{},
	}, nil
}

func targetOf(a *archive, opts Options) target {
	t := target{python: a.name.pythonMinor(), exclude: opts.Exclude}
	t.arch, _ = a.name.arch() // checked on opening
	for _, m := range a.members {
		if t.arch == "" && m.elf != nil && m.elf.Loadable {
			t.arch = manylinux.ArchOf(m.elf.Machine)
		}
	}
	t.moduleTags = a.name.moduleTags(string(t.arch))
	return t
}

// fault adds a fault, or adds its file to an earlier one about the same name. It returns the index.
func (au *auditor) fault(f Fault) int {
	key := [2]string{string(f.Kind), f.Name}
	at, seen := au.faultAt[key]
	if !seen {
		at = len(au.report.Faults)
		au.faultAt[key] = at
		au.report.Faults = append(au.report.Faults, f)
	} else if first := &au.report.Faults[at]; first.File != f.File && !slices.Contains(first.Also, f.File) {
		first.Also = append(first.Also, f.File)
	}
	return at
}

// faultOf adds a fault that a file has by itself.
func (au *auditor) faultOf(f *file, kind Kind, name, message, cure string) {
	shown := au.show(f.path)
	at := au.fault(Fault{Kind: kind, File: shown, Name: name, Message: message, Chain: []string{shown}, Cure: cure})
	au.faultsOfFile[f.path] = append(au.faultsOfFile[f.path], at)
}

// faultIn adds a fault of a loaded object, with the chain that leads to it.
func (au *auditor) faultIn(o *ldso.Object, kind Kind, name, message, cure string) {
	at := au.fault(Fault{
		Kind: kind, File: au.show(o.Path), Name: name, Message: message, Chain: append(au.chain(o), name), Cure: cure,
	})
	au.faultsOfObject[o] = append(au.faultsOfObject[o], at)
}

func (au *auditor) chain(o *ldso.Object) []string {
	var chain []string
	for ; o != nil; o = o.Parent {
		chain = append(chain, au.show(o.Path))
		if pkg := au.importer[o]; o.Parent == nil && pkg != "" {
			chain = append(chain, "import "+pkg)
		}
	}
	slices.Reverse(chain)
	return chain
}

func (au *auditor) warn(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(au.report.Warnings, text) {
		au.report.Warnings = append(au.report.Warnings, text)
	}
}

// checkLoading makes the checks that need only the picture of the site, and no archive.
func (au *auditor) checkLoading() {
	for l, o := range au.files {
		au.checkLinks(l, o)
		au.checkVersions(o)
		au.checkSymbols(l, o)
	}
	for _, l := range au.loads {
		au.checkStaticTLS(l)
	}
	au.checkRuntimes(openMPRuntime)
	au.checkRuntimes(hipRuntime)
	au.checkFiles()
	au.checkModules()
	au.checkExclusions()
	au.markOptional()
}

func (au *auditor) checkExclusions() {
	for _, pattern := range au.exclude {
		used := false
		for name := range au.requested {
			used = used || globs{pattern}.match(name)
		}
		if !used {
			au.warn("--exclude %q matches no library that the wheel needs", pattern)
		}
	}
}

// checkGPUTargets asks for each target in every file that has code for its vendor: a kernel that
// one library lacks fails at its launch, whatever the others hold.
func (au *auditor) checkGPUTargets() {
	for _, want := range au.opts.RequireArch {
		variable := "TORCH_CUDA_ARCH_LIST"
		if gpuimage.IsAMD(want) {
			variable = "PYTORCH_ROCM_ARCH"
		}
		fault := Fault{Kind: MissingArch, Name: want, Cure: "Build again with it in " + variable + " or `gpuext build --arch`."}
		anyOfVendor := false
		for _, m := range au.archive.members {
			if !slices.ContainsFunc(m.targets, func(t string) bool { return gpuimage.IsAMD(t) == gpuimage.IsAMD(want) }) {
				continue
			}
			// Images in files of their own come one to a target, so any of them will do.
			if has := gpuimage.Includes(m.targets, want); has || m.elf == nil {
				anyOfVendor = anyOfVendor || has
				continue
			}
			anyOfVendor = true
			fault.File, fault.Chain = m.Name, []string{m.Name, want}
			fault.Message = fmt.Sprintf("%s has no code for %s, only for %s", m.Name, want, describeTargets(m.targets))
			au.fault(fault)
		}
		if !anyOfVendor {
			fault.File, fault.Chain, fault.Message = au.report.Wheel, []string{want}, "no file in the wheel has code for "+want
			au.fault(fault)
		}
	}
}

func (au *auditor) finish() *Report {
	r := &au.report
	if au.opts.AllowOptional {
		r.Faults = slices.DeleteFunc(r.Faults, func(f Fault) bool {
			if f.Optional {
				au.warn("%s, so the optional %s will not load", f.Message, some(f.Affects))
			}
			return f.Optional
		})
	}
	slices.SortStableFunc(r.Faults, func(a, b Fault) int {
		return cmp.Compare(a.rank(), b.rank())
	})
	r.Loads = !slices.ContainsFunc(r.Faults, func(f Fault) bool { return f.Kind.stopsLoading() && !f.Optional })
	r.Platform = au.bestPlatform()

	objects := map[string]*ldso.Object{}
	for _, o := range au.files {
		objects[o.Path] = cmp.Or(objects[o.Path], o)
	}
	for _, f := range au.own.sorted(func(f *file) bool {
		return f.elf != nil && f.elf.Loadable || f.member != nil && len(f.member.targets) > 0
	}) {
		library := Library{Path: au.show(f.path), Needed: []Dependency{}, GPUTargets: []string{}}
		if f.member != nil {
			library.GPUTargets = append(library.GPUTargets, f.member.targets...)
		}
		if o := objects[f.path]; o != nil {
			for _, link := range o.Links {
				library.Needed = append(library.Needed, au.dependency(link))
			}
		}
		r.Libraries = append(r.Libraries, library)
	}
	return r
}

func (au *auditor) dependency(link ldso.Link) Dependency {
	switch to := link.To; {
	case to == nil:
		return Dependency{link.Name, "missing", ""}
	case au.isOwn(to.Path):
		return Dependency{link.Name, "wheel", au.show(to.Path)}
	case to.File != nil:
		return Dependency{link.Name, "package", au.show(to.Path)}
	case au.isSystem(to):
		return Dependency{link.Name, "system", ""}
	case driverLibrary.MatchString(path.Base(to.Path)):
		return Dependency{link.Name, "driver", ""}
	}
	return Dependency{link.Name, "assumed", ""}
}

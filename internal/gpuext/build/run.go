package build

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2/maybe"

	"github.com/gornnt/rnnt/internal/gpuext/toolchain"
)

// ErrFailed is returned, wrapped, when a compiler or the linker has refused the sources.
var ErrFailed = errors.New("the build failed")

// Options say how to run a plan.
type Options struct {
	Jobs    int       // commands at once; by default MAX_JOBS, else the number of processors
	Verbose bool      // print each command
	Log     io.Writer // progress, notices and the compilers' messages
}

// Run brings the output up to date, and reports whether it changed. A failed build leaves the old output as it was.
func (p *Plan) Run(ctx context.Context, opt Options) (bool, error) {
	changed, err := p.runOnce(ctx, opt)
	if !errors.Is(err, errLateHeaders) {
		return changed, err
	}
	if p, err = p.replan(); err != nil {
		return false, err
	}
	return p.Run(ctx, opt)
}

func (p *Plan) runOnce(ctx context.Context, opt Options) (bool, error) {
	if opt.Jobs <= 0 {
		opt.Jobs = p.defaultJobs()
	}
	if err := p.refuseWrongResults(opt.Log); err != nil {
		return false, err
	}
	unlock, err := p.lock(ctx, opt.Log)
	if err != nil {
		return false, err
	}
	defer unlock()
	if err := errors.Join(p.writeFiles(opt.Log), p.settleDeps()); err != nil {
		return false, err
	}
	for _, notice := range p.Notices {
		fmt.Fprintln(opt.Log, "note:", notice)
	}

	// Each runner keeps its own records, which the other's work makes false.
	if ninja := p.host.Ninja(); ninja != "" {
		os.RemoveAll(filepath.Join(p.BuildDir, recordsName))
		err = p.runNinja(ctx, ninja, opt)
	} else {
		os.Remove(filepath.Join(p.BuildDir, ".ninja_log"))
		err = p.runPlain(ctx, opt)
	}
	err = errors.Join(err, p.settleDeps())
	if ctx.Err() != nil {
		return false, errors.New("interrupted")
	}
	if err != nil || !p.installed() {
		err = cmp.Or(p.refuseOriginals(opt.Log), err)
	}
	switch {
	case errors.Is(err, ErrFailed) && p.advice != "":
		return false, fmt.Errorf("%w (%s)", err, p.advice)
	case err != nil:
		return false, err
	}
	changed, err := p.install()
	if changed && p.module != "" {
		p.checkEntryPoint(opt.Log)
	}
	return changed, err
}

func (p *Plan) defaultJobs() int {
	if value := strings.TrimSpace(p.host.Getenv("MAX_JOBS")); value != "" {
		if jobs, err := strconv.Atoi(value); err == nil && jobs > 0 {
			return jobs
		}
		p.notice("MAX_JOBS is ignored: %q is not a number above 0", value)
	}
	return runtime.GOMAXPROCS(0) // unlike NumCPU, it heeds a container's limit
}

// lock makes the build folder and waits for any other build in it.
// The lock is the kernel's, so it ends with this process however that ends.
func (p *Plan) lock(ctx context.Context, log io.Writer) (unlock func(), err error) {
	if err := os.MkdirAll(p.BuildDir, 0o777); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(p.BuildDir, lockName), flock.SetPermissions(0o666))
	locked, err := lock.TryLock()
	if err == nil && !locked {
		fmt.Fprintf(log, "waiting for another build in %s\n", p.relative(p.BuildDir))
		_, err = lock.TryLockContext(ctx, 50*time.Millisecond)
	}
	if err != nil {
		return nil, fmt.Errorf("locking %s: %w", p.BuildDir, err)
	}
	return func() { lock.Unlock() }, nil //nolint:errcheck // exiting unlocks too
}

// writeFiles writes what the steps read, and prints the warnings of each translation that has changed.
func (p *Plan) writeFiles(log io.Writer) error {
	p.generate(".gitignore", "*\n")
	p.generate("compile_commands.json", p.compileCommands())
	if err := errors.Join(os.MkdirAll(filepath.Join(p.BuildDir, "objects"), 0o777), p.removeOldTranslations()); err != nil {
		return err
	}
	for path, target := range p.links {
		if err := writeLink(path, target); err != nil {
			return err
		}
	}
	for _, path := range slices.Sorted(maps.Keys(p.files)) {
		changed, err := writeFile(path, p.files[path])
		if err != nil {
			return err
		}
		if changed && len(p.messages[path]) > 0 {
			fmt.Fprintln(log, strings.Join(p.messages[path], "\n"))
		}
	}
	return nil
}

// removeOldTranslations keeps the copy of a deleted header from standing in for it.
func (p *Plan) removeOldTranslations() error {
	err := filepath.WalkDir(filepath.Join(p.BuildDir, mirrorName), func(path string, entry fs.DirEntry, err error) error {
		if _, wanted := p.files[path]; err != nil || wanted || entry.IsDir() {
			return err
		}
		return os.Remove(path)
	})
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}

func (p *Plan) compileCommands() string {
	type entry struct {
		Directory string   `json:"directory"`
		File      string   `json:"file"`
		Arguments []string `json:"arguments"`
		Output    string   `json:"output"`
	}
	entries := []entry{}
	for _, s := range p.steps {
		if s.source != "" {
			entries = append(entries, entry{p.dir, s.source, s.args, s.output})
		}
	}
	text, _ := json.MarshalIndent(entries, "", "  ") // strings always encode
	return string(text) + "\n"
}

func (p *Plan) installed() bool {
	product := p.abs(p.product)
	return exists(product) && toolchain.Stamp(product) == toolchain.Stamp(p.Output)
}

// install copies the product to the output, unless it is there already.
func (p *Plan) install() (bool, error) {
	if p.installed() {
		return false, nil
	}
	product := p.abs(p.product)
	info, err := os.Stat(product)
	if err != nil {
		return false, err
	}
	data, err := os.ReadFile(product)
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(p.Output), 0o777)); err != nil {
		return false, err
	}
	// A new file takes the place of the old, so no reader sees half of it and a program that has it loaded runs on.
	if err := maybe.WriteFile(p.Output, data, info.Mode().Perm()); err != nil {
		return false, err
	}
	return true, os.Chtimes(p.Output, time.Time{}, info.ModTime())
}

// writeFile gives a file of the build folder its text, and leaves its time alone if it has that text already.
func writeFile(path string, text []byte) (changed bool, err error) {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, text) {
		return false, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return false, err
	}
	return true, maybe.WriteFile(path, text, 0o666)
}

func writeLink(path, target string) error {
	if old, err := os.Readlink(path); err == nil && old == target {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	os.Remove(path)
	return os.Symlink(target, path)
}

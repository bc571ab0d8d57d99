package wheel

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/gornnt/rnnt/internal/gpuext/manylinux"
)

// neighbours are the packages that --with names. One in an environment or a folder of wheels counts only if the wheel
// requires it with no extra, fails to import without it, or links it and it is PyTorch, or if one that counts requires it.
type neighbours struct {
	*tree
	layout
	relevance
	named       []string // the packages that were named one by one, and so are taken to be imported by the user
	namedWheels []*distribution
	archives    []*archive
	searched    []string // the paths that were given
	sites       []string // the site-packages folders that have been read

	self fileName        // the wheel under audit, which replaces any installed copy of itself
	skip map[string]bool // the files of such a copy
}

func openNeighbours(paths []string, self fileName, metadata string) (*neighbours, error) {
	n := &neighbours{tree: newTree(), layout: layoutFor(self), searched: paths, self: self, skip: map[string]bool{}}
	n.countedFiles, n.countedPackages = map[string]bool{}, map[string]bool{}
	for _, p := range paths {
		if err := n.addPath(p); err != nil {
			n.Close()
			return nil, fmt.Errorf("--with: %w", err)
		}
	}
	for _, pkg := range n.named {
		n.countPackage(pkg)
	}
	n.countRequired(metadata, "")
	for _, d := range n.namedWheels {
		n.countDistribution(d)
	}
	return n, nil
}

func (n *neighbours) Close() {
	for _, a := range n.archives {
		a.Close()
	}
}

func glob(dir, pattern string) []string {
	names, _ := fs.Glob(os.DirFS(dir), pattern) // dir stays text, whatever it holds
	for i, name := range names {
		names[i] = filepath.Join(dir, name)
	}
	return names
}

func isSitePackages(dir string) bool {
	base := filepath.Base(dir)
	return base == "site-packages" || base == "dist-packages" || len(glob(dir, "*.dist-info")) > 0
}

func isPackage(dir string) bool { return len(glob(dir, "__init__.py")) > 0 }

// addPath takes a wheel, a folder of wheels, an environment, its site-packages, or a package in that.
func (n *neighbours) addPath(name string) error {
	info, err := os.Stat(name)
	if err != nil {
		return err
	}
	if !info.IsDir() {
		return n.addWheel(name, true)
	}
	dir, err := filepath.Abs(name)
	if err != nil {
		return err
	}
	if sites := glob(dir, "lib/python3*/site-packages"); len(sites) > 0 {
		return n.addEnvironment(sites[len(sites)-1])
	}
	if isSitePackages(dir) {
		return n.addEnvironment(dir)
	}
	if wheels := glob(dir, "*.whl"); len(wheels) > 0 && !isPackage(dir) {
		for _, w := range wheels {
			if err := n.addWheel(w, false); err != nil {
				return err
			}
		}
		return nil
	}
	root := packageRoot(dir)
	if root == "" {
		if len(glob(dir, "*/__init__.py")) > 0 {
			return n.addSite(dir)
		}
		return fmt.Errorf("%s holds no Python package and no wheel; for a folder of plain libraries to bundle, use --ldpaths", name)
	}
	n.named = append(n.named, filepath.Base(root))
	return n.addFolder(root, path.Join(n.packages, filepath.Base(root)), 0)
}

// packageRoot returns the top-level package that dir is or lies in, or "".
func packageRoot(dir string) string {
	root := ""
	for parent := filepath.Dir(dir); parent != dir; dir, parent = parent, filepath.Dir(parent) {
		if base := filepath.Base(parent); base == "site-packages" || base == "dist-packages" {
			return dir
		}
		if isPackage(dir) {
			root = dir
		} else if root != "" {
			break
		}
	}
	return root
}

func (n *neighbours) addWheel(name string, named bool) error {
	a, err := openArchive(name)
	if err != nil {
		return err
	}
	n.archives = append(n.archives, a)
	if normalize(a.name.distribution) == normalize(n.self.distribution) {
		return nil
	}
	theirs, err := a.name.arch()
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if ours, _ := n.self.arch(); ours != "" && theirs != "" && ours != theirs {
		return fmt.Errorf("%s is for %s, and the wheel is for %s", name, theirs, ours)
	}
	n.install(a, n.tree)
	var files []string
	for _, m := range a.members {
		installed := n.installedPath(m.Name)
		files = append(files, installed)
		if top := n.topLevel(installed); named && installed == path.Join(n.packages, top, "__init__.py") {
			n.named = append(n.named, top)
		}
	}
	metadata, err := a.metadata("METADATA")
	d := n.addDistribution(a.name.distribution, func() string { return metadata }, func() []string { return files })
	if named {
		n.namedWheels = append(n.namedWheels, d)
	}
	return err
}

func (n *neighbours) addDistribution(name string, metadata func() string, files func() []string) *distribution {
	d := &distribution{normalize(name), sync.OnceValue(metadata), sync.OnceValue(files), map[string]bool{}}
	n.distributions = append(n.distributions, d)
	return d
}

func (n *neighbours) addSite(dir string) error {
	for _, info := range glob(dir, "*.dist-info") {
		read := func(name string) string { // an installer need not leave every file
			text, _ := os.ReadFile(filepath.Join(info, name))
			return string(text)
		}
		files := func() []string {
			var paths []string
			for name := range parseRecord(read("RECORD")).entries {
				paths = append(paths, path.Join(n.packages, name))
			}
			return paths
		}
		if name, _, _ := strings.Cut(filepath.Base(info), "-"); normalize(name) != normalize(n.self.distribution) {
			n.addDistribution(name, func() string { return read("METADATA") }, files)
			continue
		}
		for _, installed := range files() {
			n.skip[installed] = true
		}
	}
	return n.addFolder(dir, n.packages, 0)
}

// addFolder follows a link to a folder, but no such link inside that, which could lead in a circle.
func (n *neighbours) addFolder(dir, installed string, links int) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		from, to := dir+"/"+entry.Name(), installed+"/"+entry.Name()
		isDir, followed := entry.IsDir(), links
		if entry.Type()&fs.ModeSymlink != 0 {
			info, err := os.Stat(from)
			if err != nil {
				continue
			}
			isDir, followed = info.IsDir(), links+1
		}
		switch {
		case isDir && installed == n.packages && n.files[to+"/__init__.py"] != nil: // an earlier folder of the path has this package
		case isDir && entry.Name() != "__pycache__" && followed <= 1:
			if err := n.addFolder(from, to, followed); err != nil {
				return err
			}
		case !isDir && !n.skip[to]:
			n.add(&file{path: to, hostPath: from})
		}
	}
	return nil
}

// arch returns the processor that the platform tags name, or "" for a wheel tagged "any".
func (n fileName) arch() (manylinux.Arch, error) {
	var found manylinux.Arch
	for _, tag := range n.platforms {
		arch, _, err := manylinux.ParseTag(tag)
		if err == nil && found != "" && found != arch {
			return "", errors.New("its platform tags name two processors")
		} else if err == nil {
			found = arch
		}
	}
	if found == "" && !slices.Contains(n.platforms, "any") {
		return "", fmt.Errorf("it is for %s; only linux and manylinux wheels for x86_64 and aarch64 are supported",
			strings.Join(n.platforms, ", "))
	}
	return found, nil
}

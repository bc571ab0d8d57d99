//go:build linux && (amd64 || arm64)

package hip

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/gpu/dl"
)

const plainName = "libamdhip64.so"

// versionedNames are what the loader is asked for, since it cannot be asked for a pattern. In a folder, any release is found.
var versionedNames = []string{plainName + ".10", plainName + ".9", plainName + ".8", plainName + ".7", plainName + ".6"}

var runtimeName = fileName("amdhip64")

// fileName matches a library's files, among them the hashed name that a repaired wheel gives its copy.
// Its group is the major version.
func fileName(library string) *regexp.Regexp {
	return regexp.MustCompile(`^lib` + library + `(?:-[0-9a-f]+)?\.so(?:\.(\d+).*)?$`)
}

// find returns the runtime that the process has, since two of them conflict, or else opens the first on the machine.
func find(standardFolder string) (*dl.Library, error) {
	if lib := dl.Loaded(slices.Concat(mapped(runtimeName), versionedNames, []string{plainName})...); lib != nil {
		return lib, nil
	}
	return openFirst(candidates(standardFolder))
}

func openFirst(names []string) (*dl.Library, error) {
	var problems []string
	for _, name := range names {
		if name == plainName && len(problems) > 0 {
			break // it is most likely one of those again
		}
		if major := majorOf(runtimeName, name); major != 0 && major < oldestMajor {
			// Once opened, its dependencies would be given to a newer runtime further down the list.
			problems = append(problems, fmt.Sprintf("%s is for ROCm %d", name, major))
			continue
		}
		lib, err := dl.Open(name)
		if err == nil {
			return lib, nil
		}
		if !dl.IsAbsent(err, name) {
			problems = append(problems, fmt.Sprintf("%s does not load: %v", name, err))
		}
	}
	const advice = "install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm"
	if len(problems) > 0 {
		return nil, backend.Unavailablef("no usable HIP runtime was found (%s): %s", strings.Join(problems, "; "), advice)
	}
	return nil, backend.Unavailablef("no HIP runtime (%s) was found: %s", plainName, advice)
}

// mapped lists the process's files that have such a name.
func mapped(name *regexp.Regexp) (paths []string) {
	maps, _ := os.ReadFile("/proc/self/maps") // without /proc, the usual names still find it
	for line := range strings.Lines(string(maps)) {
		if start := strings.IndexByte(line, '/'); start >= 0 {
			if path := strings.TrimSuffix(line[start:], "\n"); name.MatchString(filepath.Base(path)) {
				paths = append(paths, path)
			}
		}
	}
	return slices.Compact(paths)
}

// candidates lists files, and names for the loader to look up, best first.
func candidates(standardFolder string) (names []string) {
	add := func(folder string) {
		if path := newestIn(folder, runtimeName); path != "" && !slices.Contains(names, path) {
			names = append(names, path)
		}
	}
	addInstall := func(root string) {
		if root == "" {
			return
		}
		add(filepath.Join(root, "lib"))
		add(filepath.Join(root, "lib64"))
		// From 7.14 on, each release has a folder such as core-7.14, and only a full installation links lib to one.
		for _, core := range dl.NewestFirst(root, "core") {
			add(filepath.Join(core, "lib"))
		}
	}
	addInstall(os.Getenv("ROCM_HOME"))
	addInstall(os.Getenv("ROCM_PATH"))
	sites := dl.SitePackages()
	for _, site := range sites {
		addInstall(filepath.Join(site, "_rocm_sdk_core"))
		addInstall(filepath.Join(site, "_rocm_sdk_devel"))
	}
	for _, folder := range dl.AbsoluteFolders("LD_LIBRARY_PATH") {
		add(folder)
	}
	names = append(names, versionedNames...)
	for _, root := range append([]string{standardFolder}, dl.NewestFirst(filepath.Dir(standardFolder), filepath.Base(standardFolder)+"-")...) {
		addInstall(root)
	}
	for _, site := range sites {
		addInstall(filepath.Join(site, "torch"))
	}
	// This comes last because its version shows only once it is loaded.
	return append(names, plainName)
}

// newestIn returns the newest release of a library in a folder, or "".
func newestIn(folder string, library *regexp.Regexp) (best string) {
	entries, _ := os.ReadDir(folder) // most folders that are tried do not exist
	for _, entry := range entries {
		path := filepath.Join(folder, entry.Name())
		if !library.MatchString(entry.Name()) {
			continue
		}
		if _, err := os.Stat(path); err == nil && (best == "" || majorOf(library, path) > majorOf(library, best)) {
			best = path
		}
	}
	return best
}

// majorOf reads a library's major version from its file's name, after links. It is 0 if that has none.
func majorOf(library *regexp.Regexp, name string) int {
	if filepath.Base(name) != name {
		if target, err := filepath.EvalSymlinks(name); err == nil {
			name = target
		}
	}
	major := 0
	if m := library.FindStringSubmatch(filepath.Base(name)); m != nil {
		major, _ = strconv.Atoi(m[1])
	}
	return major
}

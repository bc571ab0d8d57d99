package wheel

import (
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// addsSite matches the line by which a .pth file brings in another environment with its own .pth files.
// Other lines of code cannot be followed without running them.
var addsSite = regexp.MustCompile(`^import\s.*\bsite\.addsitedir\(r?["']([^"']+)["']\)`)

// addEnvironment adds a site-packages folder, and then the folders that its .pth files put on the path, in Python's order.
func (n *neighbours) addEnvironment(dir string) error {
	real, err := filepath.EvalSymlinks(dir)
	if err != nil || slices.Contains(n.sites, real) {
		return nil //nolint:nilerr // Python too passes over a folder that is missing, or that it has seen
	}
	n.sites = append(n.sites, real)
	if err := n.addSite(dir); err != nil {
		return err
	}
	for _, file := range glob(dir, "[^.]*.pth") {
		text, _ := os.ReadFile(file) // nor does it mind one that it cannot read
		for line := range strings.Lines(strings.TrimPrefix(string(text), "\ufeff")) {
			line = strings.TrimRight(line, " \t\r\n")
			if m := addsSite.FindStringSubmatch(line); m != nil {
				line = m[1]
			}
			if line == "" || line[0] == '#' {
				continue
			}
			if !filepath.IsAbs(line) {
				line = filepath.Join(dir, line)
			}
			if err := n.addPathEntry(line); err != nil {
				return err
			}
		}
	}
	return nil
}

// addPathEntry adds a folder that a .pth file names. Of an editable install's, which may hold anything, only the packages count.
func (n *neighbours) addPathEntry(dir string) error {
	if isSitePackages(dir) {
		return n.addEnvironment(dir)
	}
	for _, init := range glob(dir, "*/__init__.py") {
		name := filepath.Base(filepath.Dir(init))
		if installed := path.Join(n.packages, name); !n.dirs[installed] && normalize(name) != normalize(n.self.distribution) {
			if err := n.addFolder(filepath.Dir(init), installed, 0); err != nil {
				return err
			}
		}
	}
	return nil
}

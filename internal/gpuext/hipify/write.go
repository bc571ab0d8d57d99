package hipify

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	renameio "github.com/google/renameio/v2/maybe"
)

// manifestName is the file in an output folder that lists what was written there.
const manifestName = ".gpuext-hipify.json"

// A manifest maps the name of each output to its entry.
type manifest map[string]manifestEntry

type manifestEntry struct {
	Source string   `json:"source"` // relative to the output folder
	Hashes []string `json:"sha256"` // several while the file is being written
}

func readManifest(dir string) (manifest, error) {
	m := manifest{}
	path := filepath.Join(dir, manifestName)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return m, nil
	} else if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(data, &m); err != nil || m == nil {
		return nil, fmt.Errorf("%s is damaged; remove it and the files that were written beside it", path)
	}
	maps.DeleteFunc(m, func(name string, _ manifestEntry) bool { return !filepath.IsLocal(name) })
	return m, nil
}

func (m manifest) write(dir string) error {
	data, err := json.MarshalIndent(m, "", " ")
	if err != nil {
		return err
	}
	data = append(data, '\n')
	path := filepath.Join(dir, manifestName)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return nil
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	return replaceFile(path, data)
}

func hash(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

// Write puts the translations under dir and returns how many files it changed.
// Outputs that are up to date keep their times. If a file that it did not write is in the way, or one that
// was edited since, it writes nothing. It removes its own outputs whose sources are gone or have new outputs.
func (p *Plan) Write(dir string) (int, error) {
	absDir, err := filepath.Abs(dir)
	if err != nil {
		return 0, err
	}
	old, err := readManifest(dir)
	if err != nil {
		return 0, err
	}
	during, after := maps.Clone(old), maps.Clone(old)
	sources, names := map[string]bool{}, map[string]bool{}
	var pending []func() error
	var conflicts []error
	for _, file := range p.Files {
		sources[file.Source], names[file.Name] = true, true
		path, before := filepath.Join(dir, file.Name), old[file.Name].Hashes
		source, _ := filepath.Rel(absDir, file.Source)
		entry := manifestEntry{source, []string{hash(file.Text)}}
		existing, err := readRegular(path)
		switch {
		case err == nil && bytes.Equal(existing, file.Text):
			if before != nil {
				after[file.Name] = entry
			}
		case errors.Is(err, fs.ErrNotExist):
			pending = append(pending, func() error { return createFile(path, file.Text, 0o666) })
			during[file.Name], after[file.Name] = manifestEntry{source, []string{hash(nil), entry.Hashes[0]}}, entry
		case err == nil && slices.Contains(before, hash(existing)) && source != file.Name:
			pending = append(pending, func() error { return replaceFile(path, file.Text) })
			during[file.Name], after[file.Name] = manifestEntry{source, slices.Concat(before, entry.Hashes)}, entry
		case err != nil:
			conflicts = append(conflicts, err)
		case before != nil:
			conflicts = append(conflicts, fmt.Errorf("%s was edited after gpuext wrote it", path))
		default:
			conflicts = append(conflicts, fmt.Errorf("%s was not written by gpuext", path))
		}
	}
	if len(conflicts) > 0 {
		return 0, fmt.Errorf("%w\nnothing was written; move these away or choose another folder", errors.Join(conflicts...))
	}

	// The manifest goes first, so that the next run can claim what a killed one left, whole or still empty.
	if err := during.write(dir); err != nil {
		return 0, err
	}
	errs := make([]error, len(pending))
	parallel(len(pending), func(i int) { errs[i] = pending[i]() })
	if err := errors.Join(errs...); err != nil {
		return 0, err
	}
	for name, entry := range old {
		source, path := filepath.Join(absDir, entry.Source), filepath.Join(absDir, name)
		if names[name] || sources[path] {
			continue
		}
		if _, err := os.Stat(source); sources[source] || errors.Is(err, fs.ErrNotExist) && within(p.Root, source) {
			if data, err := readRegular(path); err == nil && slices.Contains(entry.Hashes, hash(data)) && os.Remove(path) == nil {
				delete(after, name)
			}
		}
	}
	return len(pending), after.write(dir)
}

func readRegular(path string) ([]byte, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is in the way, and is not a regular file", path)
	}
	return os.ReadFile(path)
}

// replaceFile writes a file whole or not at all. One that exists keeps its permissions.
func replaceFile(path string, data []byte) error {
	if err := renameio.WriteFile(path, data, 0o666); err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	return nil
}

// createFile writes a file that does not exist yet, and the folders above it.
func createFile(path string, data []byte, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Close()); err != nil {
		os.Remove(path)
	}
	return err
}

// BackupSuffix ends the name of the copy that WriteInPlace keeps of a file.
const BackupSuffix = ".prehip"

// WriteInPlace replaces the sources that change, and returns how many it did. The plan must keep names.
// Each original stays beside it under BackupSuffix, followed by a number if another backup has that name.
func (p *Plan) WriteInPlace() (int, error) {
	done := map[string]bool{} // links can give a file several names
	for _, file := range p.Files {
		if bytes.Equal(file.Original, file.Text) {
			continue
		}
		path, err := filepath.EvalSymlinks(file.Source)
		if err != nil {
			return len(done), err
		}
		if done[path] {
			continue
		}
		info, err := os.Stat(path)
		if err == nil {
			err = backUp(path, file.Original, info.Mode().Perm())
		}
		if err == nil {
			err = replaceFile(path, file.Text)
		}
		if err != nil {
			return len(done), err
		}
		done[path] = true
	}
	return len(done), nil
}

func backUp(path string, data []byte, mode fs.FileMode) error {
	name := path + BackupSuffix
	for n := 1; ; n++ {
		err := createFile(name, data, mode)
		if !errors.Is(err, fs.ErrExist) {
			return err
		}
		if existing, err := readRegular(name); err == nil && bytes.Equal(existing, data) {
			return nil
		}
		name = fmt.Sprintf("%s%s.%d", path, BackupSuffix, n)
	}
}

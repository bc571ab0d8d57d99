package main

import "strings"

const masquerade = "MasqueradingAsCUDA"

// torchV1 lists what is renamed up to PyTorch 2.10, by comparing its CUDA headers with those of its ROCm build.
// There c10::cuda is c10::hip, and extensions use wrappers "masquerading as CUDA" where they exist.
// An entry cuda::NAME marks a member of c10::cuda, which at::cuda also reaches.
func (s *sources) torchV1(exceptions map[string]string) map[string]string {
	cuda := s.read(under(s.torch, "c10/cuda")...)
	hip := s.read(s.torchROCm+"/c10/hip", s.torch+"/ATen/hip/impl")
	mentions := s.mentioned(s.torchROCm+"/c10/hip", s.torch+"/ATen/hip/impl")
	headers := s.listing(s.torch, "ATen/hip", "ATen/miopen")
	table := map[string]string{}
	for name, d := range cuda {
		renamed := strings.NewReplacer("CUDA", "HIP", "cuda", "hip").Replace(name)
		// Of the allocator, only the parts in exceptions.txt masquerade in every release.
		if _, ok := hip[renamed+masquerade]; ok && !strings.Contains(name, "Allocator") && name != "recordStream" {
			renamed += masquerade
		} else if _, kept := hip[name]; kept {
			continue
		}
		if _, ok := hip[renamed]; !ok || renamed == name || name == "cuda" || cudaName.MatchString(name) {
			continue
		}
		table[name] = renamed
		if !d.macro {
			table["cuda::"+name] = "hip::" + renamed
		}
	}
	for name, target := range exceptions {
		for part := range strings.SplitSeq(target, "::") {
			s.require(mentions[part] || headers[part], "exceptions.txt: PyTorch 2.10 for ROCm has no %s", part)
		}
		table[name] = target
	}
	return table
}

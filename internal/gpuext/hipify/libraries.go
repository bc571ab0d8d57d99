package hipify

import "strings"

// warpClasses gives the template arguments, up to the width, with which each of CUB's classes spans 32 lanes.
// Those that have no default are empty. hipCUB's default width is the wave's.
var warpClasses = map[string][]string{
	"WarpReduce":    {"", "32"},
	"WarpScan":      {"", "32"},
	"WarpExchange":  {"", "", "32"},
	"WarpMergeSort": {"", "", "32"},
	"WarpLoad":      {"", "", "hipcub::WARP_LOAD_DIRECT", "32"},
	"WarpStore":     {"", "", "hipcub::WARP_STORE_DIRECT", "32"},
}

// isWarpClass reports whether token i names one of warpClasses after "cub::".
func (s *source) isWarpClass(i int) bool {
	return s.at(i+1) == "<" && s.inCUB(i) && warpClasses[s.at(i)] != nil
}

// inAnyCUB reports whether token i is qualified by CUB's namespace, hipCUB's, or an alias of either.
func (s *source) inAnyCUB(i int) bool {
	return s.at(i-1) == "::" && (s.is(i-2, "cub", "hipcub") || s.symbols[s.at(i-2)].isCUB)
}

// learnCUB records how the name at i, which is cub or hipcub, is opened or given another name.
func (s *source) learnCUB(i int) {
	if s.at(i-1) == "::" {
		i--
	}
	switch {
	case s.at(i-1) == "using" || s.at(i-2) == "using" && s.at(i-1) == "namespace":
		s.traits |= opensCUB
	case s.at(i-1) == "=" && s.at(i-3) == "namespace":
		sym := s.symbols[s.at(i-2)]
		sym.isCUB, sym.inherited = true, false
		s.symbols[s.at(i-2)] = sym
	}
}

func (s *source) inCUB(i int) bool { return s.at(i-1) == "::" && s.at(i-2) == "cub" && s.isCUB(i-2) }

var cubVotes = []string{"WARP_BALLOT", "WARP_ANY", "WARP_ALL"}

func (s *source) isCUBVote(i int) bool { return s.is(i, cubVotes...) && s.inCUB(i) }

// omittedWidth returns the ">" of the warp class at i, and the arguments that it lacks up to its width, if any.
func (s *source) omittedWidth(i int) (end int, rest []string) {
	all := warpClasses[s.at(i)]
	if all == nil || s.at(i+1) != "<" {
		return 0, nil
	}
	count := 1
	for depth, j := 1, s.next(i+2, ",", "<", ">"); j >= 0 && j < i+reach; j = s.next(j+1, ",", "<", ">") {
		if depth += map[string]int{"<": 1, ">": -1}[s.at(j)]; depth == 1 && s.at(j) == "," {
			count++
		} else if depth == 0 && count < len(all) && all[count] != "" {
			return j, all[count:]
		} else if depth == 0 {
			break
		}
	}
	return 0, nil
}

// cubLaneFunctions count lanes and warps by the wave in hipCUB. So do the votes, where an alias keeps them from being replaced.
var cubLaneFunctions = append([]string{"LaneId", "WarpId", "LaneMaskLt", "LaneMaskLe", "LaneMaskGt", "LaneMaskGe", "MatchAny"}, cubVotes...)

// The functions of PyTorch's that follow the wave on ROCm.
var (
	torchLaneFunctions   = []string{"WARP_BALLOT", "WARP_ACTIVE_MASK", "getLaneId", "getLaneMaskLt", "getLaneMaskLe", "getLaneMaskGt", "getLaneMaskGe"}
	torchReductions      = []string{"WarpReduceSum", "WarpReduceMax", "WarpReduce"}
	torchBlockReductions = []string{"BlockReduceSum", "BlockReduceMax", "BlockReduce"}
	torchShuffles        = []string{"WARP_SHFL", "WARP_SHFL_UP", "WARP_SHFL_DOWN"} // WARP_SHFL_XOR keeps to its half of a wave
)

// hipLaneFunctions are those of HIP and its compiler that number the lanes of the whole wave.
var hipLaneFunctions = []string{"__lane_id", "__lanemask_lt", "__lanemask_gt", "__lanemask_eq", "__builtin_amdgcn_mbcnt_lo", "__builtin_amdgcn_mbcnt_hi",
	"__builtin_amdgcn_ballot_w64", "__builtin_amdgcn_read_exec", "__builtin_amdgcn_readlane", "__mbcnt_lo", "__mbcnt_hi", "__ockl_lane_u32"}

// isLaneNumber reports whether token i calls for a lane's place in the wave, which is also its count of the lanes below it.
func (s *source) isLaneNumber(i int) bool {
	return s.at(i) == "__lane_id" || strings.HasSuffix(s.at(i), "mbcnt_hi") && s.is(i+2, "~", "-", "0xffffffff", "0xffffffffu")
}

// keepTo32Lanes gives the width 32 to the call at i, of a function that spans the wave.
func (s *source) keepTo32Lanes(i int) {
	switch name := s.at(i); {
	case isPrimitive(name):
		s.replace(i, s.supplyPrimitive(name[2:], i))
	case s.closer(i) < 0:
		s.reportAs(Error, i, ruleMixedWidth, name+" spans the wave, in code for 32 lanes", "keep it to 32 lanes")
	case s.isLaneNumber(i):
		s.insert(i, "(")
		s.replace(s.closer(i), ") & 31)")
	default:
		s.insert(s.closer(i), ", 32")
	}
}

// keepsToWarp reports whether the result of the call at i, or of the call around it, is at once cut down to one warp's part.
func (s *source) keepsToWarp(i int) bool {
	end := s.closer(i)
	for s.at(end+1) == ")" && strings.HasSuffix(s.at(i), "mbcnt_lo") {
		end++
	}
	return s.is(end+1, "%", "&") && s.at(end+2) != "&" || s.spell(end+1, end+2) == ">>"
}

// libraryLanes returns the flags of token i if it names something of CUB's, PyTorch's or HIP's that is translated as it is.
func (s *source) libraryLanes(i int) laneFlags {
	called, torch := s.at(i+1) == "(", s.traits&usesTorch != 0
	ofCUB := s.inAnyCUB(i) || s.traits&opensCUB != 0 && s.at(i-1) != "::"
	// After a using-directive, PyTorch's reductions differ from CUB's classes by their names, or by taking an operator.
	ofTorch := torch && s.at(i-2) == "cuda_utils" || s.traits&hasTorchWaves != 0 && (!strings.HasSuffix(s.at(i), "Reduce") || len(s.arguments(i)) > 1)
	switch _, omitted := s.omittedWidth(i); {
	case called && s.declares(i):
	case s.is(i+1, "(", "<") && s.is(i, cubLaneFunctions...) && ofCUB, ofCUB && omitted != nil,
		called && torch && s.is(i, torchLaneFunctions...), ofTorch && s.is(i, torchReductions...):
		return widthNative
	case ofTorch && s.is(i, torchBlockReductions...):
		return flexible | prefersWave | fillsWaves
	case called && s.is(i, hipLaneFunctions...) && s.keepsToWarp(i):
	case called && strings.HasSuffix(s.at(i), "mbcnt_lo") && s.at(s.closer(i)+1) == ")" && s.isLaneNumber(s.opener(s.closer(i)+1)-1):
	case called && s.isLaneNumber(i) && s.arms[i] == rocmOnly:
		return flexible | spansUnlessFixed | prefersWave | numbersLanes
	case called && s.is(i, hipLaneFunctions...):
		return widthNative | spansHalves
	case torch && s.at(i) == "WARP_SHFL" && len(s.arguments(i)) == 2:
		return flexible | spansUnlessFixed | prefersWave
	case torch && s.is(i, torchShuffles...) && len(s.arguments(i)) == 2:
		return flexible | spansUnlessFixed
	}
	return 0
}

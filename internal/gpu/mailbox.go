package gpu

import (
	"unsafe"

	"github.com/gornnt/rnnt/internal/backend"
	"github.com/gornnt/rnnt/internal/refine"
)

// A mailbox is host memory in which kernels report on a batch, with an event that
// says when. The host waits for that event alone, while later kernels keep the device busy.
// Its first half has the faults, and the second the results of any later kernel.
type mailbox struct {
	memory unsafe.Pointer
	half   int // in bytes
	event  uintptr
}

func (m *mailbox) faults(batch int) []backend.Fault {
	return unsafe.Slice((*backend.Fault)(m.memory), batch)
}

func results[T any](m *mailbox, n int) []T {
	return unsafe.Slice((*T)(unsafe.Add(m.memory, m.half)), n)
}

func address[T any](hostMemory []T) uintptr { return uintptr(unsafe.Pointer(&hostMemory[0])) }

// mailboxHalf is the bytes that a call needs in each half.
func mailboxHalf(p *backend.Problem) int {
	records := p.Batch
	if p.Sectioned() {
		rows, columns := p.SectionGrid()
		records *= rows * columns
	}
	return records * int(max(unsafe.Sizeof(backend.Fault{}), unsafe.Sizeof(refine.Survey{})+4, unsafe.Sizeof(refine.Weight{})))
}

// takeMailbox reuses a mailbox if it can, so that there are no more than concurrent calls.
func (g *gpuBackend) takeMailbox(half int) (*mailbox, error) {
	m := new(mailbox)
	g.mu.Lock()
	if n := len(g.mailboxes); n > 0 {
		m, g.mailboxes = g.mailboxes[n-1], g.mailboxes[:n-1]
	}
	g.mu.Unlock()

	var err error
	if m.event == 0 {
		m.event, err = g.device.NewEvent()
	}
	if err == nil && m.half < half {
		// The smaller memory is not freed, since that waits for the whole device. All of it is less than the new.
		half = max(2*half, 32<<10)
		var memory unsafe.Pointer
		if memory, err = g.device.AllocHost(2 * half); err == nil {
			m.memory, m.half = memory, half
		}
	}
	if err != nil {
		g.returnMailbox(m)
		return nil, err
	}
	return m, nil
}

func (g *gpuBackend) returnMailbox(m *mailbox) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.mailboxes = append(g.mailboxes, m)
}

// newReplayCounter returns the address of a zeroed counter in host memory, for a graph to count its replays in.
// It is never freed, since nothing says when the graph is gone.
func (g *gpuBackend) newReplayCounter() (uintptr, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.counters) == 0 {
		const count = 512
		memory, err := g.device.AllocHost(8 * count)
		if err != nil {
			return 0, err
		}
		g.counters = unsafe.Slice((*uint64)(memory), count)
	}
	counter := &g.counters[0]
	*counter, g.counters = 0, g.counters[1:]
	return uintptr(unsafe.Pointer(counter)), nil
}

package pannier

import (
	"runtime"
	"sync/atomic"

	pb "pannier/v1"
)

const (
	idWord = 1
	// These two are equal until the sidecar stops or dies.
	aliveWord, lockWord = 4, 5
	headerWords         = 16
)

// A stampFile is a sidecar's counters in shared memory. docs/near-cache.md has the format. It is
// unmapped by the garbage collector, since a hit may be reading it at any time.
type stampFile struct {
	id    uint64
	words []uint64
}

// covers tells whether the terms refer to this file, which may be nil.
func (f *stampFile) covers(terms *pb.Reuse) bool {
	return f != nil && terms.GetFileId() == f.id &&
		uint64(max(terms.KeySlot, terms.NamespaceSlot)) < uint64(len(f.words))
}

// isUnchanged tells whether the sidecar lives, and has raised neither of the two stamps.
func (f *stampFile) isUnchanged(terms *pb.Reuse) bool {
	isUnchanged := atomic.LoadUint64(&f.words[terms.KeySlot]) == terms.KeyStamp &&
		atomic.LoadUint64(&f.words[terms.NamespaceSlot]) == terms.NamespaceStamp &&
		atomic.LoadUint64(&f.words[lockWord]) == f.words[aliveWord]
	runtime.KeepAlive(f)
	return isUnchanged
}

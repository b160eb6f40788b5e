package pannier

import (
	"strings"
	"sync"
	"sync/atomic"
)

const (
	// maxBacklogBytes is about 25,000 short keys, for each sort of entry.
	maxBacklogBytes = 4 << 20
	// entryOverheadBytes is for an entry's struct and its place in the map.
	entryOverheadBytes = 150
)

type targetKind int

const (
	keyTarget targetKind = iota
	tagTarget
	namespaceTarget
)

// A scope is what the targets of one request have in common.
type scope struct {
	namespace string
	// copiesOnly spares originals.
	copiesOnly bool
}

// A target is one thing to invalidate.
type target struct {
	scope
	kind targetKind
	text string
}

func (t target) weight() int { return len(t.text) + entryOverheadBytes }

// An entry never changes. A target that is invalidated again gets a new one, which the answer to
// an earlier request cannot settle.
type entry struct {
	target
	minVersion uint64
}

// A backlog has the invalidations that a client still owes its sidecar, bounded in bytes.
//
// A caller's invalidation ends originals too, so nothing can stand in for it. What a failed Set
// leaves is copies only, and All for copies stands in for any number of those. The two sorts have
// their own entries and their own room, so neither weakens the other or crowds it out.
type backlog struct {
	// changes counts additions, so that a read can tell with no lock that nothing is due.
	changes atomic.Uint64

	mu      sync.Mutex
	entries map[target]kept
	// bytes is by copiesOnly.
	bytes map[bool]int
	// warnedOf has the namespaces that have found no room since the backlog was last empty.
	warnedOf map[string]bool
	// isWatched is whether a goroutine is sending the entries.
	isWatched bool
}

type kept struct {
	*entry
	// heldBy reaches a sidecar that has applied the entry but could not record it in Redis. Reads
	// may go on there, but a kill would lose the entry.
	heldBy *connection
}

// An addition is what came of adding entries.
type addition struct {
	// notKept is how many entries found no room.
	notKept int
	// needsWarning is true for the first such addition of a namespace in an outage.
	needsWarning bool
	// needsWatcher is true if the caller must start the goroutine that sends the entries.
	needsWatcher bool
}

// add takes entries of one namespace.
func (b *backlog) add(entries []*entry, heldBy *connection) addition {
	b.mu.Lock()
	defer b.mu.Unlock()
	added := addition{needsWatcher: !b.isWatched}
	for _, e := range entries {
		if b.hasRoom(e.target) {
			b.put(*e, heldBy)
		} else {
			added.notKept++
		}
		if b.bytes[true] > maxBacklogBytes {
			b.tradeCopies()
		}
	}
	if namespace := entries[0].namespace; added.notKept > 0 {
		b.put(allCopiesOf(namespace), nil)
		added.needsWarning, b.warnedOf[namespace] = !b.warnedOf[namespace], true
	}
	b.changes.Add(1)
	b.isWatched = true
	return added
}

// stopWatching returns true if nothing is left, and the goroutine must then end.
func (b *backlog) stopWatching() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.isWatched = len(b.entries) > 0
	return !b.isWatched
}

func (b *backlog) size() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.entries)
}

// drain removes every entry, and returns how many each namespace had.
func (b *backlog) drain() map[string]int {
	b.mu.Lock()
	defer b.mu.Unlock()
	counts := map[string]int{}
	for t := range b.entries {
		counts[t.namespace]++
		b.remove(t)
	}
	return counts
}

// list returns the entries that a sidecar holds, or those that it does not, by scope.
func (b *backlog) list(conn *connection, held bool) map[scope][]*entry {
	b.mu.Lock()
	defer b.mu.Unlock()
	byScope := map[scope][]*entry{}
	for _, k := range b.entries {
		if (k.heldBy == conn) == held {
			byScope[k.scope] = append(byScope[k.scope], k.entry)
		}
	}
	return byScope
}

func (b *backlog) hold(entries []*entry, conn *connection) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, e := range entries {
		if b.entries[e.target].entry == e {
			b.entries[e.target] = kept{e, conn}
		}
	}
}

func (b *backlog) settle(entries []*entry) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, e := range entries {
		if b.entries[e.target].entry == e {
			b.remove(e.target)
		}
	}
	if len(b.entries) == 0 {
		clear(b.warnedOf)
	}
}

func (b *backlog) hasRoom(t target) bool {
	_, isKept := b.entries[t]
	return t.copiesOnly || t.kind == namespaceTarget || isKept || b.bytes[false]+t.weight() <= maxBacklogBytes
}

func (b *backlog) put(e entry, heldBy *connection) {
	if b.entries == nil {
		b.entries, b.bytes, b.warnedOf = map[target]kept{}, map[bool]int{}, map[string]bool{}
	}
	e.text = strings.Clone(e.text) // It may be a part of a much larger string.
	if earlier, ok := b.entries[e.target]; !ok {
		b.bytes[e.copiesOnly] += e.weight()
	} else if earlier.minVersion > e.minVersion {
		e.minVersion = earlier.minVersion
		if earlier.heldBy != heldBy {
			heldBy = nil
		}
	}
	b.entries[e.target] = kept{&e, heldBy}
}

func (b *backlog) remove(t target) {
	delete(b.entries, t)
	b.bytes[t.copiesOnly] -= t.weight()
}

// tradeCopies trades the fullest namespace's copies-only keys for all of its copies.
func (b *backlog) tradeCopies() {
	var fullest scope
	weights := map[scope]int{}
	for t := range b.entries {
		if t.copiesOnly {
			if weights[t.scope] += t.weight(); weights[t.scope] > weights[fullest] {
				fullest = t.scope
			}
		}
	}
	for t := range b.entries {
		if t.scope == fullest {
			b.remove(t)
		}
	}
	b.put(allCopiesOf(fullest.namespace), nil)
}

func allCopiesOf(namespace string) entry {
	return entry{target: target{scope{namespace, true}, namespaceTarget, ""}}
}

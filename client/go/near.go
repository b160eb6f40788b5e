package pannier

import (
	"container/list"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "pannier/v1"
)

const (
	// copyOverheadBytes is for a copy's structs and its places in the map and the list.
	copyOverheadBytes = 550
	// largestShare keeps one value from pushing out more than a quarter of the others.
	largestShare = 4
	// linger keeps an expired copy, so that its hits reach the sidecar with the next read.
	linger = 5 * time.Second
)

type fullKey struct{ namespace, key string }

// A nearCopy is good while its time lasts and its two stamps are unchanged.
type nearCopy struct {
	name     fullKey
	response *pb.GetResponse
	stamps   *stampFile
	until    time.Time
	hits     atomic.Uint32
	place    *list.Element
}

func (c *nearCopy) weight() int { return len(c.name.key) + cap(c.response.Value) + copyOverheadBytes }

// A nearCache holds the replies that the sidecar lets this process reuse. The sidecar raises a
// stamp before it acknowledges an invalidation, so a hit needs no message and no lock.
type nearCache struct {
	maxBytes int
	copies   sync.Map

	mu sync.Mutex
	// Copies last about a second and are then stored anew, so the oldest is the coldest.
	byAge     list.List
	usedBytes int
	// droppedAt is when copies were last ended with no stamp. An earlier request's reply may be old.
	droppedAt time.Time
	// otherHits has each namespace's hits on copies that are gone, until the sidecar is told.
	otherHits map[string]uint64
}

func (n *nearCache) find(name fullKey) *nearCopy {
	found, _ := n.copies.Load(name)
	c, _ := found.(*nearCopy)
	return c
}

// hit returns nil unless the key has a good copy.
func (n *nearCache) hit(name fullKey) *pb.GetResponse {
	c := n.find(name)
	if c == nil || !c.stamps.isUnchanged(c.response.Reuse) || time.Until(c.until) <= 0 {
		return nil
	}
	c.hits.Add(1)
	return c.response
}

func (n *nearCache) takeHits(name fullKey) uint32 {
	if c := n.find(name); c != nil {
		return c.hits.Swap(0)
	}
	return 0
}

func (n *nearCache) takeOtherHits(namespace string) uint64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	hits := n.otherHits[namespace]
	delete(n.otherHits, namespace)
	return hits
}

func (n *nearCache) takeAllOtherHits() map[string]uint64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	hits := n.otherHits
	n.otherHits = map[string]uint64{}
	return hits
}

// keep takes a time from before the request was sent, and before the backlog was checked for it.
func (n *nearCache) keep(name fullKey, response *pb.GetResponse, stamps *stampFile, askedAt time.Time) {
	if !stamps.covers(response.GetReuse()) || len(response.Lease) > 0 {
		return
	}
	name.key = strings.Clone(name.key) // It may be a part of a much larger string.
	until := askedAt.Add(time.Duration(response.Reuse.ForMs) * time.Millisecond)
	c := &nearCopy{name: name, response: response, stamps: stamps, until: until}
	n.mu.Lock()
	defer n.mu.Unlock()
	if c.weight() > n.maxBytes/largestShare || !askedAt.After(n.droppedAt) {
		return
	}
	n.remove(n.find(name))
	c.place = n.byAge.PushBack(c)
	n.usedBytes += c.weight()
	n.copies.Store(name, c)
	for n.byAge.Len() > 0 {
		oldest := n.byAge.Front().Value.(*nearCopy)
		if n.usedBytes <= n.maxBytes && askedAt.Sub(oldest.until) < linger {
			return
		}
		n.remove(oldest)
	}
}

// drop ends copies for which no sidecar has raised a stamp.
func (n *nearCache) drop(namespace string, keys []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.droppedAt = time.Now()
	for _, key := range keys {
		n.remove(n.find(fullKey{namespace, key}))
	}
}

// discard ends a copy that does not decode, since no stamp is raised when a load replaces it.
func (n *nearCache) discard(name fullKey) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.remove(n.find(name))
}

func (n *nearCache) clear() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.droppedAt = time.Now()
	for n.byAge.Len() > 0 {
		n.remove(n.byAge.Front().Value.(*nearCopy))
	}
}

// close also keeps out the replies that are still on their way.
func (n *nearCache) close() {
	n.mu.Lock()
	n.maxBytes = 0
	n.mu.Unlock()
	n.clear()
}

func (n *nearCache) remove(c *nearCopy) {
	if c != nil {
		n.copies.Delete(c.name)
		n.byAge.Remove(c.place)
		n.usedBytes -= c.weight()
		if hits := c.hits.Swap(0); hits > 0 {
			n.otherHits[c.name.namespace] += uint64(hits)
		}
	}
}

package pannier

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "pannier/v1"
)

// A readStream carries all of a connection's single reads on one GetStream call. One goroutine
// sends, so reads that begin together share a message, and a frozen sidecar blocks no caller.
type readStream struct {
	call   pb.CacheService_GetStreamClient
	limits limits
	wake   chan struct{}
	// giveBack takes a lease that came after its caller had left.
	giveBack func(namespace string, held leases)

	mu        sync.Mutex
	lastID    uint32
	unsent    []*pb.StreamRead
	cancelled []uint32
	// unanswered has each read until its one answer comes, even if its caller has left.
	unanswered map[uint32]*read
	// err is why the stream ended.
	err error
}

type read struct {
	pb.StreamRead
	// answer is closed if the stream ends first.
	answer      chan *pb.GetResponse
	isCancelled bool
}

func openReadStream(ctx context.Context, conn *connection, giveBack func(string, leases)) (*readStream, error) {
	call, err := conn.stub.GetStream(ctx)
	if err != nil {
		return nil, broken(err)
	}
	s := &readStream{
		call: call, limits: conn.limits, giveBack: giveBack,
		wake: make(chan struct{}, 1), unanswered: map[uint32]*read{},
	}
	go s.send()
	return s, nil
}

func (s *readStream) get(ctx context.Context, request *pb.GetRequest, traceparent string) (*pb.GetResponse, error) {
	r := &read{answer: make(chan *pb.GetResponse, 1)}
	r.Traceparent = traceparent
	r.Request, r.TimeoutMs = request, uint32(min(max(timeLeft(ctx).Milliseconds()+1, 1), math.MaxUint32))
	if !s.limits.fit(1, sizeOfRead(&r.StreamRead)) {
		return nil, fmt.Errorf("%w: a key is past limits.max_message_bytes", ErrInvalidRequest)
	}
	if err := s.begin(r); err != nil {
		return nil, err
	}
	select {
	case response, ok := <-r.answer:
		switch {
		case !ok:
			return nil, s.err
		case response.GetFailure().GetIsStopping():
			return nil, broken(errorOf(response.Failure))
		case response.GetOutcome() == pb.Outcome_OUTCOME_FAILED:
			return nil, errorOf(response.Failure)
		}
		return response, nil
	case <-ctx.Done():
		s.cancel(r)
		return nil, contextError(ctx)
	}
}

func (s *readStream) begin(r *read) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return s.err
	}
	s.lastID++
	r.Id = s.lastID
	s.unanswered[r.Id] = r
	s.unsent = append(s.unsent, &r.StreamRead)
	s.wakeSender()
	return nil
}

func (s *readStream) cancel(r *read) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r.isCancelled = true
	if s.unanswered[r.Id] == nil {
		s.discard(r, <-r.answer)
	} else if i := slices.Index(s.unsent, &r.StreamRead); i >= 0 {
		s.unsent = slices.Delete(s.unsent, i, i+1)
		delete(s.unanswered, r.Id)
	} else {
		s.cancelled = append(s.cancelled, r.Id)
		s.wakeSender()
	}
}

// discard spares the next caller the wait for a lease that nobody holds.
func (s *readStream) discard(r *read, response *pb.GetResponse) {
	if lease := response.GetLease(); len(lease) > 0 {
		go s.giveBack(r.Request.Namespace, leases{r.Request.Key: lease})
	}
}

func (s *readStream) wakeSender() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// send ignores errors, since receive learns why the stream ended.
func (s *readStream) send() {
	for ended := s.call.Context().Done(); ; {
		select {
		case <-s.wake:
		case <-ended:
			return
		}
		s.mu.Lock()
		reads, cancelled := s.unsent, s.cancelled
		s.unsent, s.cancelled = nil, nil
		s.mu.Unlock()
		for ids := range split(cancelled, s.limits, func(uint32) int { return 0 }) {
			_ = s.call.Send(&pb.GetStreamRequest{CancelledIds: ids})
		}
		for batch := range split(reads, s.limits, sizeOfRead) {
			_ = s.call.Send(&pb.GetStreamRequest{Reads: batch})
		}
	}
}

// receive hands answers to their callers until the stream ends.
func (s *readStream) receive(p *pulse) {
	for {
		message, err := s.call.Recv()
		if err != nil {
			s.end(err)
			return
		}
		p.noteAnswer()
		s.mu.Lock()
		for _, answer := range message.Answers {
			r := s.unanswered[answer.Id]
			delete(s.unanswered, answer.Id)
			if r != nil && r.isCancelled {
				s.discard(r, answer.Response)
			} else if r != nil {
				r.answer <- answer.Response
			}
		}
		s.mu.Unlock()
	}
}

func (s *readStream) end(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch st := status.Convert(cause); {
	case errors.Is(cause, io.EOF), st.Code() == codes.Unavailable, st.Code() == codes.Canceled:
		s.err = broken(cause)
	default:
		s.err = &StatusError{st.Code(), st.Message()}
	}
	for _, r := range s.unanswered {
		close(r.answer)
	}
	s.unanswered = nil
}

func sizeOfRead(read *pb.StreamRead) int {
	r := read.Request
	return len(r.Namespace) + len(r.Key) + len(r.ConsistencyToken) + len(read.Traceparent) + crc32.Size*len(r.Undecodable)
}

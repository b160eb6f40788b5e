//go:build unix

package pannier

import (
	"bytes"
	"context"
	"errors"
	"net"
	"runtime"
	"syscall"
	"unsafe"

	pb "pannier/v1"
)

const (
	stampMagic        = "PANNIER1"
	stampSocketSuffix = ".fd"
	wordBytes         = 8
	descriptorBytes   = 4
)

// mapStampFile returns nil unless this process can reach the stamps of that very sidecar. It maps
// memory that cannot shrink. A mapping of the file itself would fault if the file were truncated.
func mapStampFile(ctx context.Context, described *pb.StampFile) *stampFile {
	if described == nil {
		return nil
	}
	descriptor, err := receiveDescriptor(ctx, described.Path+stampSocketSuffix)
	if err != nil {
		return nil
	}
	defer syscall.Close(descriptor)
	var stat syscall.Stat_t
	if syscall.Fstat(descriptor, &stat) != nil || stat.Size <= headerWords*wordBytes {
		return nil
	}
	memory, err := syscall.Mmap(descriptor, 0, int(stat.Size), syscall.PROT_READ, syscall.MAP_SHARED)
	if err != nil {
		return nil
	}
	words := unsafe.Slice((*uint64)(unsafe.Pointer(&memory[0])), len(memory)/wordBytes)
	stamps := &stampFile{described.Id, words}
	isRight := bytes.HasPrefix(memory, []byte(stampMagic)) && words[idWord] == described.Id
	runtime.AddCleanup(stamps, func(memory []byte) { _ = syscall.Munmap(memory) }, memory)
	if !isRight {
		return nil
	}
	return stamps
}

// receiveDescriptor takes what the stamp socket sends.
func receiveDescriptor(ctx context.Context, path string) (int, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return 0, err
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	control := make([]byte, syscall.CmsgSpace(descriptorBytes))
	_, size, _, _, err := socket.(*net.UnixConn).ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return 0, err
	}
	if messages, _ := syscall.ParseSocketControlMessage(control[:size]); len(messages) > 0 {
		if descriptors, _ := syscall.ParseUnixRights(&messages[0]); len(descriptors) > 0 {
			return descriptors[0], nil
		}
	}
	return 0, errors.New("the stamp socket sent no descriptor")
}

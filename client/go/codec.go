package pannier

import (
	"bytes"
	"fmt"
	"unsafe"

	"google.golang.org/protobuf/proto"
)

// A Codec turns values into bytes and back. Each read decodes anew, so callers share nothing that
// they could change. The codecs here refuse a value that would not come back equal.
type Codec[T any] struct {
	// Encode returns bytes that nothing changes afterwards.
	Encode func(T) ([]byte, error)
	// Decode gets bytes that other callers share. It must not change them, nor let its caller.
	Decode func([]byte) (T, error)

	// checkComplete may refuse bytes that decode, if a loader would give more. It may be nil.
	checkComplete func([]byte) error
}

// Bytes copies a value on each read and write.
func Bytes() Codec[[]byte] {
	clone := func(data []byte) ([]byte, error) { return bytes.Clone(data), nil }
	return Codec[[]byte]{Encode: clone, Decode: clone}
}

// String takes any bytes, and copies nothing on a read.
func String() Codec[string] {
	return Codec[string]{
		Encode: func(text string) ([]byte, error) { return []byte(text), nil },
		// A reply's bytes never change, so they can be a string's.
		Decode: func(data []byte) (string, error) {
			return unsafe.String(unsafe.SliceData(data), len(data)), nil
		},
	}
}

// Proto is for a generated message's pointer type, as in Proto[*shop.Price]().
func Proto[M proto.Message]() Codec[M] {
	decode := func(data []byte) (M, error) {
		var none M
		message := none.ProtoReflect().Type().New().Interface().(M)
		return message, proto.Unmarshal(data, message)
	}
	encode := func(message M) ([]byte, error) {
		data, err := proto.Marshal(message)
		if err != nil {
			return nil, err
		}
		if back, err := decode(data); err != nil || !proto.Equal(message, back) {
			return nil, changeError("")
		}
		return data, nil
	}
	return Codec[M]{Encode: encode, Decode: decode}
}

// A placeError names a place in a value, and never its data.
type placeError struct{ place, trouble string }

func (e placeError) Error() string { return "value" + e.place + " " + e.trouble }

func changeError(place string) error { return placeError{place, "would not come back equal"} }

// A codecError leaves its cause's text out, since a library's message may quote the value.
type codecError struct {
	action, namespace string
	cause             error
}

func (e *codecError) Error() string {
	reason := fmt.Sprintf("%T", e.cause)
	if place, ok := e.cause.(placeError); ok {
		reason = place.Error()
	}
	return fmt.Sprintf("%v: a value in %q does not %s: %s", ErrCodec, e.namespace, e.action, reason)
}

func (e *codecError) Unwrap() []error { return []error{ErrCodec, e.cause} }

func (n *Namespace[T]) encode(value T) ([]byte, error) {
	data, err := n.codec.Encode(value)
	if err != nil {
		return nil, &codecError{"encode", n.name, err}
	}
	return data, nil
}

func (n *Namespace[T]) decode(data []byte) (T, error) {
	value, err := n.codec.Decode(data)
	if err != nil {
		var zero T
		return zero, &codecError{"decode", n.name, err}
	}
	return value, nil
}

// decodeComplete is decode for a caller with a loader, who need not settle for part of a value.
func (n *Namespace[T]) decodeComplete(data []byte) (T, error) {
	value, err := n.decode(data)
	if err == nil && n.codec.checkComplete != nil {
		if err := n.codec.checkComplete(data); err != nil {
			var zero T
			return zero, &codecError{"decode", n.name, err}
		}
	}
	return value, err
}

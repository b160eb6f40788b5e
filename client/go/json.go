package pannier

import (
	"encoding/json"
	"fmt"
	"reflect"
	"time"
)

// JSON uses encoding/json. It refuses, for example, an unexported field that is set, an int in a
// field of type any, NaN, a string that is not UTF-8, and a time in a named zone.
//
// It also notices a struct that has changed since a value was cached. If a field was renamed, the
// value does not decode. If one was added, a loader replaces the value, and Get gives the field's
// zero. A field that is tagged omitempty or omitzero may be absent.
func JSON[T any]() Codec[T] {
	decode := func(data []byte) (value T, err error) {
		if err = json.Unmarshal(data, &value); err != nil {
			return value, err
		}
		return value, shapeOf(reflect.TypeFor[T]()).check(data, hasRenamedField)
	}
	encode := func(value T) ([]byte, error) {
		// A pointer lets the methods of *T take part, as they do in decoding.
		data, err := json.Marshal(&value)
		if err != nil {
			return nil, err
		}
		back, err := decode(data)
		if err != nil {
			return nil, err
		}
		if place, differs := difference(reflect.ValueOf(&value).Elem(), reflect.ValueOf(&back).Elem()); differs {
			return nil, changeError(place)
		}
		return data, nil
	}
	checkComplete := func(data []byte) error { return shapeOf(reflect.TypeFor[T]()).check(data, mayLackField) }
	return Codec[T]{encode, decode, checkComplete}
}

// difference finds a place where two values differ, such as ".Rows[3].Price". It is like
// reflect.DeepEqual, but a nil slice or map equals an empty one, and a type with an Equal method,
// such as net.IP, decides for itself. A place holds no data, and so no map's key.
func difference(a, b reflect.Value) (place string, differs bool) {
	if !a.IsValid() || !b.IsValid() {
		return "", a.IsValid() != b.IsValid()
	}
	if a.Type() != b.Type() {
		return "", true
	}
	if a.Kind() == reflect.Pointer || a.Kind() == reflect.Interface {
		return difference(a.Elem(), b.Elem())
	}
	if a.Type() == reflect.TypeFor[time.Time]() && a.CanInterface() &&
		losesZone(a.Interface().(time.Time), b.Interface().(time.Time)) {
		return ".Location()", true
	}
	if equal := equalMethodOf(a); equal.IsValid() {
		return "", !equal.Call([]reflect.Value{b})[0].Bool()
	}
	switch a.Kind() {
	case reflect.Struct:
		for i := range a.NumField() {
			if place, differs := difference(a.Field(i), b.Field(i)); differs {
				return "." + a.Type().Field(i).Name + place, true
			}
		}
		return "", false
	case reflect.Slice, reflect.Array:
		for i := range min(a.Len(), b.Len()) {
			if place, differs := difference(a.Index(i), b.Index(i)); differs {
				return fmt.Sprintf("[%d]%s", i, place), true
			}
		}
		return "", a.Len() != b.Len()
	case reflect.Map:
		for key, value := range a.Seq2() {
			if place, differs := difference(value, b.MapIndex(key)); differs {
				return "[...]" + place, true
			}
		}
		return "", a.Len() != b.Len()
	case reflect.Func:
		return "", !a.IsNil() || !b.IsNil()
	default:
		return "", !a.Equal(b)
	}
}

// losesZone tells whether a time came back without its named zone, such as Europe/Berlin. JSON keeps
// only the offset, which is enough for UTC, for a bare offset and for the process's own zone.
func losesZone(sent, back time.Time) bool {
	name := sent.Location().String()
	abbreviation, _ := sent.Zone()
	return sent.Location() != time.Local && name != "" && abbreviation != "UTC" && name != back.Location().String()
}

// equalMethodOf returns a value's Equal(T) bool, or the zero Value.
func equalMethodOf(value reflect.Value) reflect.Value {
	if value.CanInterface() && value.NumMethod() > 0 {
		if method := value.MethodByName("Equal"); method.IsValid() {
			t := method.Type()
			if t.NumIn() == 1 && t.In(0) == value.Type() && t.NumOut() == 1 && t.Out(0).Kind() == reflect.Bool {
				return method
			}
		}
	}
	return reflect.Value{}
}

// encoding/json passes over a member that a struct lacks, and leaves a field that the text lacks at
// its zero. After a deploy changes a struct, an old value would so decode into a wrong one. This
// file compares the members of each object with the fields of its struct.

package pannier

import (
	"bytes"
	"cmp"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"sync"
)

// A shape is what a type expects of JSON. It is nil for a type that holds no struct to compare.
type shape struct {
	// fields is for a struct, and element for a slice, array or map.
	fields  []field
	element *shape
}

type field struct {
	name  string
	shape *shape
	// isRequired is true if the field is written even when it is zero.
	isRequired bool
}

// A mismatch is how one object differs from its struct.
type mismatch struct{ lacksRequired, lacksOptional, hasUnknown bool }

// hasRenamedField holds where data would be dropped, and a zero take its place.
func hasRenamedField(m mismatch) bool { return m.lacksRequired && m.hasUnknown }

// mayLackField also holds for a field that was added, and for an optional one that was renamed.
func mayLackField(m mismatch) bool { return m.lacksRequired || m.lacksOptional && m.hasUnknown }

var shapes sync.Map

func shapeOf(t reflect.Type) *shape {
	known, ok := shapes.Load(t)
	if !ok {
		known, _ = shapes.LoadOrStore(t, buildShape(t, map[reflect.Type]*shape{}))
	}
	return known.(*shape)
}

// buildShape takes the shapes that it has begun, since a type may hold itself.
func buildShape(t reflect.Type, begun map[reflect.Type]*shape) *shape {
	if s, ok := begun[t]; ok {
		return s
	}
	// A type that reads or writes its own JSON decides for itself what it needs.
	if p := reflect.PointerTo(t); p.Implements(reflect.TypeFor[json.Unmarshaler]()) ||
		p.Implements(reflect.TypeFor[json.Marshaler]()) {
		return nil
	}
	s := &shape{}
	switch t.Kind() {
	case reflect.Pointer:
		return buildShape(t.Elem(), begun)
	case reflect.Slice, reflect.Array, reflect.Map:
		begun[t] = s
		if s.element = buildShape(t.Elem(), begun); s.element == nil {
			begun[t] = nil
		}
	case reflect.Struct:
		begun[t] = s
		s.fields = fieldsOf(t, begun)
	}
	return begun[t]
}

func fieldsOf(t reflect.Type, begun map[reflect.Type]*shape) (fields []field) {
	// What encoding/json writes for the zero value is required, whatever its rules for embedding.
	required := membersOfZero(t)
	visible := reflect.VisibleFields(t)
	slices.SortStableFunc(visible, func(a, b reflect.StructField) int { return len(a.Index) - len(b.Index) })
	for _, f := range visible {
		tag := f.Tag.Get("json")
		name, options, _ := strings.Cut(tag, ",")
		if f.IsExported() && tag != "-" && (name != "" || !f.Anonymous) {
			name = cmp.Or(name, f.Name)
			if !slices.ContainsFunc(fields, func(outer field) bool { return outer.name == name }) {
				isRequired := required[name] != nil
				if required == nil {
					isRequired = len(f.Index) == 1 && !strings.Contains(options, "omit")
				}
				fields = append(fields, field{name, buildShape(f.Type, begun), isRequired})
				delete(required, name)
			}
		}
	}
	for name := range required {
		fields = append(fields, field{name, nil, true})
	}
	return fields
}

// membersOfZero returns nil if a struct's zero cannot be written. A field's own MarshalJSON may
// refuse a zero, or panic on one, since the application never gives it any.
func membersOfZero(t reflect.Type) (members map[string]json.RawMessage) {
	defer func() { _ = recover() }()
	if zero, err := json.Marshal(reflect.New(t).Interface()); err == nil {
		_ = json.Unmarshal(zero, &members)
	}
	return members
}

// check returns an error that names a missing field, if any object of the text is refused.
func (s *shape) check(text []byte, isRefused func(mismatch) bool) error {
	if s == nil {
		return nil
	}
	if place := (&jsonWalk{text, isRefused}).value(s); place != "" {
		return placeError{place, "is missing"}
	}
	return nil
}

// A jsonWalk reads text that json.Unmarshal has accepted, so it checks no syntax. It is here since
// json.Decoder's tokens cost more than the decoding itself.
type jsonWalk struct {
	rest      []byte
	isRefused func(mismatch) bool
}

// value passes one value, and returns the place of a missing field or "".
func (w *jsonWalk) value(s *shape) (place string) {
	opening := w.token()
	if len(opening) == 0 || opening[0] != '{' && opening[0] != '[' {
		return ""
	}
	isObject := opening[0] == '{'
	if isObject && s != nil && s.element == nil {
		return w.members(s.fields)
	}
	var element *shape
	if s != nil {
		element = s.element
	}
	for w.hasMore() {
		if isObject {
			w.token()
		}
		if place := w.value(element); place != "" {
			return "[...]" + place
		}
	}
	return ""
}

func (w *jsonWalk) members(fields []field) (place string) {
	var m mismatch
	// The capacity keeps this off the heap for most structs.
	seen := append(make([]bool, 0, 64), make([]bool, len(fields))...)
	for i := -1; w.hasMore(); {
		if i = indexOfField(fields, w.token(), i+1); i < 0 {
			m.hasUnknown = true
			w.value(nil)
		} else if place := w.value(fields[i].shape); place != "" {
			return "." + fields[i].name + place
		} else {
			seen[i] = true
		}
	}
	missing := ""
	for i, f := range fields {
		if !seen[i] && !m.lacksRequired {
			missing, m.lacksRequired, m.lacksOptional = f.name, f.isRequired, m.lacksOptional || !f.isRequired
		}
	}
	if w.isRefused(m) {
		return "." + missing
	}
	return ""
}

// indexOfField matches as encoding/json does: exactly, or else in any case. Members mostly come in
// the order of the fields, so it tries the likely one first.
func indexOfField(fields []field, quoted []byte, likely int) int {
	if likely < len(fields) && len(quoted) > 1 && fields[likely].name == string(quoted[1:len(quoted)-1]) {
		return likely
	}
	name := string(bytes.Trim(quoted, `"`))
	if strings.Contains(name, `\`) {
		var unescaped string
		_ = json.Unmarshal(quoted, &unescaped)
		name = unescaped
	}
	if i := slices.IndexFunc(fields, func(f field) bool { return f.name == name }); i >= 0 {
		return i
	}
	return slices.IndexFunc(fields, func(f field) bool { return strings.EqualFold(f.name, name) })
}

// hasMore tells whether an array or object goes on. If not, it passes the closing bracket.
func (w *jsonWalk) hasMore() bool {
	w.skipSeparators()
	if len(w.rest) > 0 && (w.rest[0] == '}' || w.rest[0] == ']') {
		w.rest = w.rest[1:]
		return false
	}
	return len(w.rest) > 0
}

// token passes an opening bracket, a string, a number or a word, and returns it.
func (w *jsonWalk) token() []byte {
	w.skipSeparators()
	text, end := w.rest, 1
	switch {
	case len(text) == 0:
		return nil
	case text[0] == '"':
		end = lengthOfString(text)
	case text[0] != '{' && text[0] != '[':
		for end < len(text) && text[end] != ',' && text[end] != '}' && text[end] != ']' {
			end++
		}
	}
	w.rest = text[end:]
	return text[:end]
}

// lengthOfString takes text that begins with a quote. A later one ends the string, unless an odd
// number of backslashes precede it.
func lengthOfString(text []byte) int {
	for end := 1; ; end++ {
		quote := bytes.IndexByte(text[end:], '"')
		if quote < 0 {
			return len(text)
		}
		end += quote
		if backslashes := end - len(bytes.TrimRight(text[:end], `\`)); backslashes%2 == 0 {
			return end + 1
		}
	}
}

func (w *jsonWalk) skipSeparators() {
	for len(w.rest) > 0 && (w.rest[0] <= ' ' || w.rest[0] == ',' || w.rest[0] == ':') {
		w.rest = w.rest[1:]
	}
}

package pannier_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/big"
	"strings"
	"testing"
	"time"
	_ "time/tzdata"

	"pannier"
	pb "pannier/v1"
)

type row struct {
	Name    string
	At      time.Time
	Parent  *row
	Rows    []row `json:",omitempty"`
	Counts  map[int]int
	Amount  big.Int
	Price   float64
	Extra   any
	Skipped string `json:"-"`
	private string
}

func TestJSONTakesWhatComesBackEqual(t *testing.T) {
	codec := pannier.JSON[row]()
	value := row{
		Name: "<a>", At: time.Now(), Parent: &row{}, Rows: []row{}, Counts: map[int]int{1: 2},
		Amount: *big.NewInt(math.MaxInt64), Extra: map[string]any{"a": []any{1.5, nil}},
	}
	back := must(codec.Decode(must(codec.Encode(value))))
	want(t, back.At.Equal(value.At) && back.Amount.Int64() == math.MaxInt64, true)
}

func TestJSONRefusesWhatWouldChangeAndNamesNoData(t *testing.T) {
	rows := pannier.NewNamespace(connect(t, pannier.Options{}), "things", pannier.JSON[row]())
	cycle := &row{}
	cycle.Parent = cycle
	for reason, value := range map[string]row{
		"value.Rows[1].private ": {Rows: []row{{}, {private: "secret"}}},
		"value.Parent.Skipped ":  {Parent: &row{Skipped: "secret"}},
		"value.Extra[...] ":      {Extra: map[string]any{"secret": 1}},
		"value.Name ":            {Name: "secret\xff"},
		"UnsupportedValueError":  {Price: math.NaN()},
		"UnsupportedTypeError":   {Extra: func() {}},
		"json.":                  *cycle,
	} {
		_, err := rows.Set(t.Context(), t.Name(), value)
		wantError(t, err, pannier.ErrCodec)
		if !strings.Contains(err.Error(), reason) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%q should hold %q and no data", err, reason)
		}
		_, err = rows.GetOrLoad(t.Context(), t.Name(), loads(value))
		wantError(t, err, pannier.ErrCodec)
	}
	want(t, must(rows.Read(t.Context(), t.Name())).Found, false)
}

func TestAValueThatDoesNotDecodeFailsOnlyItsKey(t *testing.T) {
	client, good, bad := connect(t, pannier.Options{}), t.Name()+"good", t.Name()+"bad"
	must(things(client).Set(t.Context(), good, "7"))
	must(things(client).Set(t.Context(), bad, "seven"))
	found, err := pannier.NewNamespace(client, "things", pannier.JSON[int]()).GetMany(t.Context(), []string{good, bad})
	wantError(t, err.(*pannier.PartialError).Failures[bad], pannier.ErrCodec)
	want(t, len(found) == 1 && found[good] == 7, true)
}

func TestProtoGivesAMessageBackAndRefusesNil(t *testing.T) {
	messages := pannier.NewNamespace(connect(t, pannier.Options{}), "things", pannier.Proto[*pb.Failure]())
	must(messages.Set(t.Context(), t.Name(), &pb.Failure{Code: 7}))
	want(t, must(messages.Read(t.Context(), t.Name())).Value.Code, 7)
	_, err := messages.Set(t.Context(), t.Name(), nil)
	wantError(t, err, pannier.ErrCodec)
}

func TestChangingReturnedBytesChangesNothingForTheNextCaller(t *testing.T) {
	values := pannier.NewNamespace(connect(t, pannier.Options{}), "things", pannier.Bytes())
	for range 4 {
		value := must(values.GetOrLoad(t.Context(), t.Name(), loads([]byte("abc"))))
		want(t, string(value), "abc")
		value[0] = 'x'
	}
}

func TestJSONRefusesATimeWhoseZoneWouldBeLost(t *testing.T) {
	codec, now := pannier.JSON[row](), time.Now()
	for _, zone := range []*time.Location{time.UTC, time.Local, time.FixedZone("", 3600), must(time.LoadLocation("Etc/UTC"))} {
		want(t, must(codec.Decode(must(codec.Encode(row{At: now.In(zone)})))).At.Equal(now), true)
	}
	for _, zone := range []*time.Location{must(time.LoadLocation("Europe/Berlin")), time.FixedZone("CET", 3600)} {
		_, err := codec.Encode(row{Parent: &row{At: now.In(zone)}})
		want(t, fmt.Sprint(err), "value.Parent.At.Location() would not come back equal")
	}
}

type Audit struct{ By string }

type order struct {
	Audit
	Title string
	Note  string `json:"note,omitempty"`
	Lines []struct{ Cents int }
	ByID  map[string]*order `json:",omitempty"`
	Raw   json.RawMessage   `json:",omitempty"`
}

func TestJSONNoticesAStructThatHasChanged(t *testing.T) {
	const rest = `"By": "ada", "Lines": [{"Cents": 1}]`
	client := connect(t, pannier.Options{})
	orders := pannier.NewNamespace(client, "things", pannier.JSON[order]())
	for name, c := range map[string]struct {
		cached, getError string
		isReloaded       bool
	}{
		"the same":                {`{"Title": "a \"}\\", ` + rest + `}`, "", false},
		"another case, escaped":   {` { "ti\u0074le" : null , "Raw": {"a": [{}]}, ` + rest + ` } `, "", false},
		"a field removed":         {`{"Title": "", "note": "n", "Raw": 1, "ByID": {}, "Old": [{"a": 1}], ` + rest + `}`, "", false},
		"a field renamed":         {`{"Name": "secret", ` + rest + `}`, "value.Title is missing", true},
		"an embedded one renamed": {`{"Title": "", "Author": "secret", "Lines": null}`, "value.By is missing", true},
		"renamed in a slice":      {`{"Title": "", "By": "", "Lines": [{"Cents": 1}, {"Price": 2}]}`, "value.Lines[...].Cents is missing", true},
		"renamed in a map":        {`{"Title": "", "ByID": {"secret": {"Name": "", ` + rest + `}}, ` + rest + `}`, "value.ByID[...].Title is missing", true},
		"a field added":           {`{` + rest + `}`, "", true},
		"an optional one renamed": {`{"Title": "", "remark": "r", ` + rest + `}`, "", true},
	} {
		t.Run(name, func(t *testing.T) {
			must(things(client).Set(t.Context(), t.Name(), c.cached))
			_, _, err := orders.Get(t.Context(), t.Name())
			want(t, errors.Is(err, pannier.ErrCodec), c.getError != "")
			want(t, strings.HasSuffix(fmt.Sprint(err), c.getError), true)
			for _, title := range []string{"first load", "second load"} {
				got := must(orders.GetOrLoad(t.Context(), t.Name(), loads(order{Title: title})))
				want(t, got.Title == "first load", c.isReloaded)
			}
		})
	}
}

// A zero of either type cannot be written.
type (
	amount struct{ cents *int }
	state  string
)

func (a amount) MarshalJSON() ([]byte, error)     { return json.Marshal(*a.cents) }
func (a *amount) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &a.cents) }

func (s state) MarshalText() ([]byte, error) {
	if s == "" {
		return nil, errors.New("no such state")
	}
	return []byte(s), nil
}

func TestJSONComparesAStructWhoseZeroCannotBeWritten(t *testing.T) {
	noticesARenameBeside(t, amount{new(int)})
	noticesARenameBeside(t, state("paid"))
}

func noticesARenameBeside[T any](t *testing.T, value T) {
	type invoice struct {
		*Audit
		Field T
		Title string
		Note  string `json:",omitempty"`
	}
	codec := pannier.JSON[invoice]()
	text := string(must(codec.Encode(invoice{Field: value, Title: "a"})))
	_, err := codec.Decode([]byte(strings.Replace(text, "Title", "Name", 1)))
	want(t, fmt.Sprint(err), "value.Title is missing")
}

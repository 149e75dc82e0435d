package tests

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/runtime/serializer/cbor"
	cbordirect "k8s.io/apimachinery/pkg/runtime/serializer/cbor/direct"
	"k8s.io/client-go/rest"
)

const (
	jsonType     = "application/json"
	yamlType     = "application/yaml"
	protobufType = "application/vnd.kubernetes.protobuf"
	cborType     = "application/cbor"
)

// age matches the cell of a Table that changes every second.
var age = regexp.MustCompile(`"(\d+[ms])+"`)

type request struct {
	method, path string
	headers      map[string]string
	body         []byte
}

func get(path, accept string) request {
	return request{method: http.MethodGet, path: path, headers: map[string]string{"Accept": accept}}
}

func (r request) with(name, value string) request {
	r.headers = maps.Clone(r.headers)
	r.headers[name] = value
	return r
}

type reply struct {
	Code    int
	Headers http.Header
	Body    string
}

// endpoint sends requests as they are given. It adds no encoding and follows no redirect.
type endpoint struct {
	url       string
	transport http.RoundTripper
	protocol  string
}

func newEndpoint(t *testing.T, config *rest.Config, protocol string) endpoint {
	config = rest.CopyConfig(config)
	config.DisableCompression = true
	if protocol == "HTTP/1.1" {
		config.NextProtos = []string{"http/1.1"}
	}
	transport, err := rest.TransportFor(config)
	require.NoError(t, err)
	return endpoint{url: config.Host, transport: transport, protocol: protocol}
}

func (e endpoint) send(t *testing.T, r request) reply {
	outgoing, err := http.NewRequestWithContext(t.Context(), r.method, e.url+r.path, bytes.NewReader(r.body))
	require.NoError(t, err)
	for name, value := range r.headers {
		outgoing.Header.Set(name, value)
	}
	incoming, err := e.transport.RoundTrip(outgoing)
	require.NoError(t, err, r.path)
	defer incoming.Body.Close()
	require.Equal(t, e.protocol, incoming.Proto)

	body := io.Reader(incoming.Body)
	if incoming.Header.Get("Content-Encoding") == "gzip" {
		body, err = gzip.NewReader(body)
		require.NoError(t, err)
	}
	content, err := io.ReadAll(body)
	require.NoError(t, err, r.path)
	if strings.HasPrefix(incoming.Header.Get("Content-Type"), cborType) {
		content = cborAsJSON(t, content)
		// The order of the fields decides how well they compress.
		if incoming.Header.Get("Content-Encoding") == "gzip" {
			incoming.Header.Del("Content-Length")
		}
	}
	if strings.Contains(r.headers["Accept"], "as=Table") {
		content = age.ReplaceAll(content, []byte(`"age"`))
	}
	return reply{Code: incoming.StatusCode, Headers: incoming.Header, Body: string(content)}
}

// cborAsJSON makes a sequence of CBOR items comparable, since the server orders their fields at random.
func cborAsJSON(t *testing.T, content []byte) []byte {
	var lines bytes.Buffer
	frames := cbor.NewFramer().NewFrameReader(io.NopCloser(bytes.NewReader(content)))
	for frame := make([]byte, len(content)+1); ; {
		length, err := frames.Read(frame)
		if errors.Is(err, io.EOF) {
			return lines.Bytes()
		}
		require.NoError(t, err)
		var item any
		require.NoError(t, cbordirect.Unmarshal(frame[:length], &item))
		require.NoError(t, json.NewEncoder(&lines).Encode(item))
	}
}

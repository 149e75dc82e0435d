package tests

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"

	"k8s.io/client-go/rest"
)

// traffic records what a Go client's requests met, below the retries of client-go.
type traffic struct {
	mutex          sync.Mutex
	plainLists     int
	streamingLists int
	failures       []string
}

type roundTripper func(*http.Request) (*http.Response, error)

func (r roundTripper) RoundTrip(request *http.Request) (*http.Response, error) {
	return r(request)
}

// record returns the configuration with its requests recorded. Lists count if they are of this resource.
func (tr *traffic) record(config *rest.Config, resource string) *rest.Config {
	config = rest.CopyConfig(config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(request *http.Request) (*http.Response, error) {
			reply, err := next.RoundTrip(request)
			tr.add(request, resource, reply, err)
			return reply, err
		})
	})
	return config
}

func (tr *traffic) add(request *http.Request, resource string, reply *http.Response, err error) {
	tr.mutex.Lock()
	defer tr.mutex.Unlock()
	query := request.URL.Query()
	switch {
	case err != nil:
		tr.failures = append(tr.failures, fmt.Sprintf("%s %s: %v", request.Method, request.URL.Path, err))
	case reply.StatusCode >= 400 && reply.StatusCode != http.StatusNotFound:
		tr.failures = append(tr.failures, fmt.Sprintf("%s %s: %s %s",
			request.Method, request.URL.Path, reply.Status, reply.Header.Get("Fleetgate-Error")))
	case request.Method != http.MethodGet || !strings.HasSuffix(request.URL.Path, "/"+resource):
	case query.Has("sendInitialEvents"):
		tr.streamingLists++
	case !query.Has("watch") && !query.Has("continue"):
		tr.plainLists++
	}
}

// lists counts the lists of either kind that a server began to answer.
func (tr *traffic) lists() int {
	tr.mutex.Lock()
	defer tr.mutex.Unlock()
	return tr.plainLists + tr.streamingLists
}

func (tr *traffic) streamed() int {
	tr.mutex.Lock()
	defer tr.mutex.Unlock()
	return tr.streamingLists
}

func (tr *traffic) failed() []string {
	tr.mutex.Lock()
	defer tr.mutex.Unlock()
	return slices.Clone(tr.failures)
}

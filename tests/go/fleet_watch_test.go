package tests

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
)

// fleetWatch keeps one namespace's ConfigMaps of every cluster, as the manual tells a client to.
type fleetWatch struct {
	t       *testing.T
	mutex   sync.Mutex
	objects map[string]versions
	synced  map[string]bool
	// resets counts the RESET lines.
	resets int
}

type fleetLine struct {
	Cluster string
	Type    string
	Object  metav1.PartialObjectMetadata
	Error   *struct{ Reason string }
}

// startFleetWatch watches through the proxy at which config points, and begins anew whenever the
// reply ends.
func startFleetWatch(t *testing.T, config *rest.Config, namespace, parameters string) *fleetWatch {
	client, err := rest.HTTPClientFor(config)
	require.NoError(t, err)
	server, err := url.Parse(config.Host)
	require.NoError(t, err)
	target := fmt.Sprintf("https://%s/fleet/v1/query/api/v1/namespaces/%s/configmaps?watch=true&limit=5%s", server.Host, namespace, parameters)
	watch := &fleetWatch{t: t}
	done := make(chan struct{})
	t.Cleanup(func() { <-done })
	go func() {
		defer close(done)
		wait.UntilWithContext(t.Context(), func(ctx context.Context) { watch.follow(ctx, client, target) }, 200*time.Millisecond)
	}()
	return watch
}

func (w *fleetWatch) follow(ctx context.Context, client *http.Client, target string) {
	w.mutex.Lock()
	w.objects, w.synced = map[string]versions{}, map[string]bool{}
	w.mutex.Unlock()
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, target, nil)
	reply, err := client.Do(request)
	if err != nil {
		return
	}
	defer reply.Body.Close()
	for lines := json.NewDecoder(reply.Body); reply.StatusCode == http.StatusOK; {
		var line fleetLine
		if lines.Decode(&line) != nil {
			return
		}
		w.apply(line)
	}
}

func (w *fleetWatch) apply(line fleetLine) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.objects[line.Cluster] == nil {
		w.objects[line.Cluster] = versions{}
	}
	objects := w.objects[line.Cluster]
	_, isKnown := objects[line.Object.Name]
	switch line.Type {
	case "ADDED", "MODIFIED":
		objects.add(&line.Object)
	case "DELETED":
		delete(objects, line.Object.Name)
	case "SYNCED":
		w.synced[line.Cluster] = true
	case "RESET":
		w.resets++
		fallthrough
	case "GONE":
		delete(w.objects, line.Cluster)
		delete(w.synced, line.Cluster)
	default:
		assert.NotNil(w.t, line.Error, "a line of type %q", line.Type)
		delete(w.synced, line.Cluster)
	}
	if line.Type == "ADDED" {
		assert.False(w.t, isKnown, "%s was added twice", line.Object.Name)
	}
}

// view returns nil unless the cluster is synced.
func (w *fleetWatch) view(cluster string) versions {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if !w.synced[cluster] {
		return nil
	}
	return maps.Clone(w.objects[cluster])
}

// takeResets returns the number of RESET lines since it was last called.
func (w *fleetWatch) takeResets() (count int) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	count, w.resets = w.resets, 0
	return count
}

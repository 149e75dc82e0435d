package main

import (
	"context"
	"log/slog"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
)

// clusters runs a manager for each cluster, so that one which is down holds up no other.
type clusters struct {
	proxy *rest.Config
	stops map[string]context.CancelFunc
	uids  map[string]string
}

func newClusters(proxy *rest.Config) *clusters {
	return &clusters{proxy: proxy, stops: map[string]context.CancelFunc{}, uids: map[string]string{}}
}

// run makes sure that the cluster has a manager. A rebuilt cluster has another UID and gets a new
// one, since a manager remembers which APIs its cluster serves. The UID is empty while it is unknown.
func (c *clusters) run(ctx context.Context, id, uid string) {
	if known := c.uids[id]; uid != "" && uid != known {
		if known != "" {
			c.stop(id)
		}
		slog.Info("identified", "cluster", id, "uid", uid)
		c.uids[id] = uid
	}
	if c.stops[id] != nil {
		return
	}
	slog.Info("starting", "cluster", id)
	ctx, c.stops[id] = context.WithCancel(ctx)
	config := rest.CopyConfig(c.proxy)
	config.Host += "/clusters/" + id
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := runManager(ctx, config, id); err != nil && ctx.Err() == nil {
			slog.Warn("cannot manage", "cluster", id, "error", err)
		}
	}, 5*time.Second)
}

func (c *clusters) stop(id string) {
	if stop := c.stops[id]; stop != nil {
		slog.Info("stopping", "cluster", id)
		stop()
		delete(c.stops, id)
		delete(c.uids, id)
	}
}

func (c *clusters) keepOnly(ids sets.Set[string]) {
	for id := range c.stops {
		if !ids.Has(id) {
			c.stop(id)
		}
	}
}

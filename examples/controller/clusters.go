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
}

func newClusters(proxy *rest.Config) *clusters {
	return &clusters{proxy: proxy, stops: map[string]context.CancelFunc{}}
}

func (c *clusters) start(ctx context.Context, id string) {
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
	}
}

func (c *clusters) keepOnly(ids sets.Set[string]) {
	for id := range c.stops {
		if !ids.Has(id) {
			c.stop(id)
		}
	}
}

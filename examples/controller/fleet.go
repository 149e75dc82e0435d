package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
)

// event is one line of the fleet watch. Its object is a cluster's status, or else an error.
type event struct {
	Type   watch.EventType `json:"type"`
	Object struct {
		ID      string `json:"id"`
		UID     string `json:"uid"`
		Message string `json:"message"`
	} `json:"object"`
}

// followFleet keeps the clusters in step with the fleet until the context ends. While the fleet
// cannot be watched, the known clusters go on.
func followFleet(ctx context.Context, client *http.Client, url string, clusters *clusters) {
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		if err := watchFleet(ctx, client, url, clusters); err != nil && ctx.Err() == nil {
			slog.Warn("cannot watch the fleet", "error", err)
		}
	}, time.Second, 0.5, true)
}

func watchFleet(ctx context.Context, client *http.Client, url string, clusters *clusters) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	reply, err := client.Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		status, _ := io.ReadAll(reply.Body)
		return fmt.Errorf("%s: %s", reply.Status, status)
	}

	present := sets.New[string]()
	for decoder := json.NewDecoder(reply.Body); ; {
		var event event
		if err := decoder.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		switch event.Type {
		case watch.Added, watch.Modified:
			present.Insert(event.Object.ID)
			clusters.run(ctx, event.Object.ID, event.Object.UID)
		case watch.Deleted:
			present.Delete(event.Object.ID)
			clusters.stop(event.Object.ID)
		case watch.Bookmark:
			// Every cluster has now been named, so any other went while no watch was open.
			clusters.keepOnly(present)
		case watch.Error:
			return errors.New(event.Object.Message)
		}
	}
}

package direct

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/rest"

	"fleetgate.dev/tests/lab"
)

// newPythonClient starts python.py, which reads the name of a work and prints the seconds that it took.
func newPythonClient(b *testing.B, way way) client {
	file := func(config *rest.Config) string { return lab.WriteFile(b, "kubeconfig", lab.Kubeconfig(b, config)) }
	members := []string{}
	for _, member := range way.members {
		members = append(members, file(member))
	}
	settings, err := json.Marshal(map[string]any{
		"core": file(way.core), "newest": file(way.newest), "members": members, "query": way.query,
		"queried_path": queriedPath, "queried": queried, "size": way.size, "bulk_size": bulkSize, "write_size": writeSize,
		"pods": pods, "shards": shards, "page_size": pageSize, "events": events, "events_after": way.eventsAfter,
	})
	require.NoError(b, err)
	command := exec.Command(lab.Program(b, "tools/python/bin/python"), lab.Repository("tests/go/direct/python.py"), string(settings))
	input, err := command.StdinPipe()
	require.NoError(b, err)
	var output io.Reader
	output, err = command.StdoutPipe()
	require.NoError(b, err)
	lab.Start(b, command)
	lines := bufio.NewReader(output)
	return func(b *testing.B, work string) time.Duration {
		fmt.Fprintln(input, work)
		var seconds float64
		_, err := fmt.Fscanln(lines, &seconds)
		require.NoError(b, err)
		return time.Duration(seconds * float64(time.Second))
	}
}

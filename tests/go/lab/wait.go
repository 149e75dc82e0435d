package lab

import (
	"errors"
	"testing"
	"time"
)

// patience is far above what any condition needs, since a loaded machine must not fail a test.
const patience = time.Minute

// Eventually waits until check returns nil, and fails with its last error otherwise.
func Eventually(t testing.TB, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain for %s: %v", what, err)
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// Until waits until the condition holds.
func Until(t testing.TB, what string, holds func() bool) {
	t.Helper()
	Eventually(t, what, func() error {
		if holds() {
			return nil
		}
		return errors.New("it has not happened")
	})
}

package lab

import (
	"crypto/rand"
	"strings"
)

// Noise returns text that gzip shrinks by only a third.
func Noise(size int) string {
	var text strings.Builder
	for text.Len() < size {
		text.WriteString(rand.Text())
	}
	return text.String()[:size]
}

"""Ops that only move values."""
